"""`recipe=folder` fits itself: a new run's model and schedule follow from the user's images."""

import functools
import math
import statistics
from typing import Any, NamedTuple

from simclr.config.schema import Config
from simclr.config.settings import flatten, with_settings
from simclr.data.sources.base import Source, Tick, read_each
from simclr.data.sources.builtin import is_synthetic
from simclr.errors import SettingsError
from simclr.evaluation.splits import sample
from simclr.model.backbone import architecture, build_backbone, patch_size, timm_arguments
from simclr.reporting.verdict import DOWNLOAD
from simclr.training.scaling import Choice, batch_for_few

MEASURED_IMAGES = 33
FULL_SIZE = 224
PATCH_SIZES = (16, 8, 4, 2)
MIN_GRID = 7  # A view has at least this many patches a side, where it can.
MIN_SIZE_FOR_BLUR = 128
ENOUGH_FROM_SCRATCH = 100_000  # images


class Scale(NamedTuple):
    """A ViT, and the settings that suit it."""

    name: str
    max_size: int
    batch_size: int
    lr: float
    depth: int | None = None  # None keeps timm's own.
    width: int | None = None
    heads: int | None = None
    projector_layers: int = 2
    projector_width: int = 4096
    views: int = 2
    temperature: float = 0.1
    patch_drop: float = 0.5


TINY, SMALL, BASE = (f"vit_{name}_patch16_224" for name in ("tiny", "small", "base"))
FOR_SMALL_IMAGES = Scale(TINY, FULL_SIZE, 384, 1e-3, projector_width=2048, temperature=0.2)
FOR_LARGE_IMAGES = Scale(SMALL, FULL_SIZE, 384, 3e-4)
FOR_MILLIONS = Scale(BASE, FULL_SIZE, 1536, 6e-4)
# With train.minutes on a CPU, these serve budgets below so many minutes of one core.
_frugal = functools.partial(Scale, TINY, views=4, patch_drop=0.75)
FOR_BUDGETS = {
    40: _frugal(32, 32, 5e-3, depth=3, width=128, heads=4, projector_layers=1, projector_width=512),
    400: _frugal(64, 96, 3e-3, depth=6, width=192, heads=3, projector_width=1024),
    4000: _frugal(128, 192, 1.5e-3, projector_width=2048),
}


def fits_itself(config: Config) -> bool:
    """Initial weights bring their own sizes, and noise is for timing the recipe as it stands."""
    return (
        config.recipe == "folder" and not config.model.init and not is_synthetic(config.data.root)
    )


def typical_side(images: Source, tick: Tick) -> int:
    """The median shorter side of a few images. If none can be read, training will say so."""
    some = sample(images, MEASURED_IMAGES, seed=0)
    sides: list[int] = []
    for number in range(len(some)):
        tick()
        sides += read_each(some, lambda picture: min(picture.size), [number])[0].values()
    return statistics.median_low(sides) if sides else FULL_SIZE


def fit(
    config: Config, typed: list[str], images: int, side: int, cores: int | None
) -> tuple[Config, list[str]]:
    """Choose what the user has not typed, and give a line for each choice.

    `cores` counts all CPUs of a run. It is None on other devices, and matters only with
    train.minutes.
    """
    made = []

    def choose(settings: dict[str, Any], reason: str) -> None:
        nonlocal config
        if free := {key: value for key, value in settings.items() if key not in typed}:
            config = with_settings(config, free)
            made.append(str(Choice(free, reason)))

    minutes = config.train.minutes
    core_minutes = minutes * cores if minutes and cores else math.inf
    scale, because = _scale(images, side, core_minutes)
    # A typed width or head count belongs to the recipe's own ViT, and so does its learning rate.
    if {"model.name", "model.width", "model.heads", "model.timm_arguments"} & set(typed):
        scale = scale._replace(lr=FOR_LARGE_IMAGES.lr)
    else:
        shape = {key: getattr(scale, key) for key in ("name", "depth", "width", "heads")}
        choose({f"model.{key}": value for key, value in shape.items()}, because)
    choose(*_view_size(config, typed, side, scale.max_size))

    batch = scale.batch_size
    if 2 <= images < batch:
        batch = batch_for_few(images)
        choose({"train.batch_size": batch}, f"{images:,} images fill no larger one")
    else:
        choose({"train.batch_size": batch}, "it suits that model and so many images")
    if config.optim.name == "muon":
        lr = scale.lr * math.sqrt(min(1, config.train.batch_size / scale.batch_size))
        choose({"optim.lr": float(f"{lr:.2g}")}, "it suits Muon with that model and batch")
    if not (minutes or config.train.steps):
        choose({"train.epochs": _epochs(images)}, "the fewer the images, the more epochs they need")

    method = {
        "views.large": scale.views,
        "projector.hidden_layers": scale.projector_layers,
        "projector.hidden_dim": scale.projector_width,
        "loss.temperature": scale.temperature,
        "model.patch_drop": scale.patch_drop,
    }
    choose(_changes(config, method), "a smaller model learns faster so")
    if config.model.image_size < MIN_SIZE_FOR_BLUR:
        gentle = {"augment.min_crop_area": 0.3, "augment.blur_p": 0.0}
        choose(gentle, "small views have no detail to spare")
    if not config.augment.upright:
        mild = dict.fromkeys(("augment.brightness", "augment.contrast", "augment.saturation"), 0.2)
        mild |= {"augment.hue": 0.05, "augment.grey_p": 0.0}
        choose(mild, "from above or through a microscope, colour often tells the classes apart")
    return config, [*made, *_advice(images)]


def _advice(images: int) -> list[str]:
    if images >= ENOUGH_FROM_SCRATCH:
        return []
    return [
        f"{'advice':<11}with {images:,} images, pretrained weights usually serve better than a "
        f"start from scratch. To continue some, add model.init={DOWNLOAD}"
    ]


def _changes(config: Config, settings: dict[str, Any]) -> dict[str, Any]:
    now = flatten(config)
    return {key: value for key, value in settings.items() if value != now[key]}


def _scale(images: int, side: int, core_minutes: float) -> tuple[Scale, str]:
    for limit, scale in FOR_BUDGETS.items():
        if core_minutes < limit:
            return scale, f"a larger one would learn less in {core_minutes:g} core minutes"
    reason = f"it suits {images:,} images of about {side} px"
    if images >= 1_000_000:
        return FOR_MILLIONS, reason
    if side >= MIN_SIZE_FOR_BLUR or images >= 100_000:
        return FOR_LARGE_IMAGES, reason
    return FOR_SMALL_IMAGES, reason


def _view_size(config: Config, typed: list[str], side: int, most: int) -> Choice:
    """The largest view that enlarges no typical image, in whole patches."""
    model = config.model
    size = min(side, most)
    reason = f"the images' shorter side is about {side} px"
    if size < side:
        reason += ", and more than this costs more than it gives"
    if {"model.name", "model.patch_size", "model.timm_arguments"} & set(typed):
        patch = patch_size(architecture(model), timm_arguments(model))
        size = max(2, patch, size - size % patch)
        if (
            "model.image_size" not in typed
            and size != model.image_size
            and not _takes(config, size)
        ):
            reason = f"{model.name} cannot take {size} px. Type a size that it takes"
            return Choice({"model.image_size": model.image_size}, reason)
        return Choice({"model.image_size": size}, reason)
    if "model.image_size" in typed:
        size = model.image_size
        dividing = [each for each in range(2, PATCH_SIZES[0] + 1) if size % each == 0]
        fine = [each for each in dividing if size // each >= MIN_GRID]
        # Where only a tiny patch divides a large view, the usual one loses less at the edges.
        patch = max(fine, default=min(dividing, default=0))
        if not patch or size // patch > FULL_SIZE // PATCH_SIZES[1]:
            return Choice({}, "")
        return Choice({"model.patch_size": patch}, f"it divides views of {size} px")
    patch = next((each for each in PATCH_SIZES if size // each >= MIN_GRID), PATCH_SIZES[-1])
    size = max(patch, size - size % patch)
    return Choice({"model.image_size": size, "model.patch_size": patch}, reason)


def _takes(config: Config, size: int) -> bool:
    """Some architectures take only certain sizes, and say so only when they run."""
    try:
        build_backbone(with_settings(config, {"model.image_size": size}).model)
    except SettingsError:
        return False
    return True


def _epochs(images: int) -> int:
    """300 for 100,000 images, as published for ViTs, and about half for ten times as many."""
    epochs = 300 * (100_000 / max(1, images)) ** 0.25
    return int(min(max(round(epochs, -1), 100), 1000))
