"""The rules of `recipe=folder`: a model and a schedule that suit the user's images."""

import functools
import math
from typing import NamedTuple

from simclr.config.schema import Config
from simclr.config.settings import with_settings
from simclr.data.sources.builtin import is_synthetic
from simclr.errors import SettingsError
from simclr.model.backbone import architecture, build_backbone, patch_size, timm_arguments
from simclr.plan.facts import FULL_SIZE, Choice, Facts
from simclr.plan.schedule import batch_for_few

PATCH_SIZES = (16, 8, 4, 2)
MIN_GRID = 7  # A view has at least this many patches a side, where it can.
MIN_SIZE_FOR_BLUR = 128
# With any of these stated, the model is the user's own, and only its input is chosen.
OWN_MODEL = {"model.name", "model.width", "model.heads", "model.timm_arguments"}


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


def applies(config: Config) -> bool:
    """Initial weights bring their own sizes, and noise is for timing the recipe as it stands."""
    is_real = not is_synthetic(config.data.root)
    return config.recipe == "folder" and not config.model.init and is_real


def _scale(config: Config, facts: Facts) -> tuple[Scale, str]:
    if config.train.minutes and facts.device == "cpu":
        core_minutes = config.train.minutes * facts.cores
        for limit, scale in FOR_BUDGETS.items():
            if core_minutes < limit:
                return scale, f"a larger model would learn less in {core_minutes:g} core minutes"
    reason = f"it suits {facts.images:,} images of about {facts.side} px"
    if facts.images >= 1_000_000:
        return FOR_MILLIONS, reason
    if facts.side >= MIN_SIZE_FOR_BLUR or facts.images >= 100_000:
        return FOR_LARGE_IMAGES, reason
    return FOR_SMALL_IMAGES, reason


def model_size(config: Config, facts: Facts) -> list[Choice]:
    scale, reason = _scale(config, facts)
    shape = {f"model.{key}": getattr(scale, key) for key in ("name", "depth", "width", "heads")}
    return [] if OWN_MODEL & facts.stated else [Choice(shape, reason)]


def view_size(config: Config, facts: Facts) -> list[Choice]:
    """The largest view that enlarges no typical image, in whole patches."""
    model = config.model
    size = min(facts.side, _scale(config, facts)[0].max_size)
    reason = f"the images' shorter side is about {facts.side} px"
    if size < facts.side:
        reason += ", but larger views would cost more time than they are worth"
    has_own_patch = {"model.name", "model.patch_size", "model.timm_arguments"} & facts.stated
    if "model.image_size" in facts.stated:
        return [] if has_own_patch else _patch_for(model.image_size)
    if has_own_patch:
        patch = patch_size(architecture(model), timm_arguments(model))
        size = max(2, patch, size - size % patch)
        is_possible = size == model.image_size or _takes(config, size)
        return [Choice({"model.image_size": size}, reason)] if is_possible else []
    patch = next((each for each in PATCH_SIZES if size // each >= MIN_GRID), PATCH_SIZES[-1])
    size = max(patch, size - size % patch)
    return [Choice({"model.image_size": size, "model.patch_size": patch}, reason)]


def _patch_for(size: int) -> list[Choice]:
    dividing = [each for each in range(2, PATCH_SIZES[0] + 1) if size % each == 0]
    fine = [each for each in dividing if size // each >= MIN_GRID]
    patch = max(fine, default=min(dividing, default=0))
    # Where only a tiny patch divides a large view, the usual one loses less at the edges.
    if not patch or size // patch > FULL_SIZE // PATCH_SIZES[1]:
        return []
    return [Choice({"model.patch_size": patch}, f"it divides views of {size} px")]


def _takes(config: Config, size: int) -> bool:
    """Some architectures take only certain sizes, and say so only when they run."""
    try:
        build_backbone(with_settings(config, {"model.image_size": size}).model)
    except SettingsError:
        return False
    return True


def method(config: Config, facts: Facts) -> list[Choice]:
    scale, _ = _scale(config, facts)
    of_scale = {
        "views.large": scale.views,
        "projector.hidden_layers": scale.projector_layers,
        "projector.hidden_dim": scale.projector_width,
        "loss.temperature": scale.temperature,
        "model.patch_drop": scale.patch_drop,
    }
    choices = [Choice(of_scale, "they help a model of this size to learn fast")]
    if config.model.image_size < MIN_SIZE_FOR_BLUR:
        gentle = {"augment.min_crop_area": 0.3, "augment.blur_p": 0.0}
        choices.append(Choice(gentle, "small views have no detail to spare"))
    if not config.augment.upright:
        mild = dict.fromkeys(("augment.brightness", "augment.contrast", "augment.saturation"), 0.2)
        mild |= {"augment.hue": 0.05, "augment.grey_p": 0.0}
        reason = "from above or through a microscope, colour often tells the classes apart"
        choices.append(Choice(mild, reason))
    return choices


def schedule(config: Config, facts: Facts) -> list[Choice]:
    """These values are for one CPU process. schedule.py then scales them to the devices."""
    scale, _ = _scale(config, facts)
    batch = scale.batch_size
    reason = "it suits that model and this number of images"
    if "train.batch_size" in facts.stated:
        batch = config.train.batch_size
    elif 2 <= facts.images < batch:
        batch = batch_for_few(facts.images)
        reason = f"{facts.images:,} images cannot fill a larger batch"
    choices = [Choice({"train.batch_size": batch}, reason)]
    if config.optim.name == "muon":
        peak = FOR_LARGE_IMAGES.lr if OWN_MODEL & facts.stated else scale.lr
        lr = float(f"{peak * math.sqrt(min(1, batch / scale.batch_size)):.2g}")
        choices.append(Choice({"optim.lr": lr}, "it suits Muon with that model and batch"))
    if not (config.train.minutes or config.train.steps):
        # 300 for 100,000 images is as published for ViTs. Ten times as many get about half.
        epochs = 300 * (100_000 / facts.images) ** 0.25
        length = {"train.epochs": int(min(max(round(epochs, -1), 100), 1000))}
        choices.append(Choice(length, "the fewer the images, the more epochs they need"))
    return choices
