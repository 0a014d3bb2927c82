"""The settings that follow from the initial weights or from the images, never from the hardware."""

from typing import Any

import torch
from timm.layers import PatchEmbed
from torch import nn

from simclr.config.schema import Config
from simclr.config.settings import flatten, with_settings
from simclr.data.augment import normalise, to_unit_range
from simclr.data.bands import Survey, listed
from simclr.data.images.picture import Bands
from simclr.data.sources.base import Source, read_each
from simclr.data.views import Crops, ModelInput
from simclr.distributed.host import HostChannel
from simclr.errors import RunError, SettingsError
from simclr.evaluation.splits import sample
from simclr.model.backbone import (
    TIMM_ARGUMENTS,
    architecture,
    check_architecture,
    patch_size,
    size_problem,
    stem_and_blocks,
    timm_arguments,
)
from simclr.model.encoder import is_vit
from simclr.model.spec import ModelSpec
from simclr.model.structured_start import can_be_structured, structure
from simclr.reporting.log import Log

READING = ("data.bands", "data.value_range")
# With model.trained_blocks=auto, this share of the blocks trains from so many images on.
AUTO_BLOCKS = {0: 1 / 3, 2_000: 0.6, 100_000: 0.75}
WHITENING_IMAGES = 256  # A structured start measures the patches of so many.
SMALL_SIDE = 3 / 7  # SwAV and DINO put views of 96 px beside those of 224.


def with_architecture_of(spec: ModelSpec, config: Config, typed: list[str]) -> Config:
    """Take the architecture from the initial weights, in each key that the user has not typed."""
    given = spec.model_input
    theirs = {ours: spec.arguments.get(name) for ours, name in TIMM_ARGUMENTS.items()}
    del theirs["drop_path"]
    patch = patch_size(spec.architecture, spec.arguments)
    size = min(given.size, config.model.image_size)
    others = spec.arguments.keys() - {*TIMM_ARGUMENTS.values(), "img_size", "in_chans"}
    theirs |= {
        "name": spec.architecture,
        "patch_size": theirs["patch_size"] and patch,
        "image_size": size if size == given.size else max(1, round(size / patch)) * patch,
        "timm_arguments": {name: spec.arguments[name] for name in sorted(others)} or None,
        "mean": given.mean,
        "std": given.std,
    }
    adopted = {f"model.{key}": value for key, value in theirs.items()}
    return with_settings(config, {key: adopted[key] for key in adopted if key not in typed})


def with_bands(
    config: Config, typed: list[str], survey: Survey, start: ModelInput | None
) -> tuple[Config, list[str]]:
    """Choose a new run's bands, their range and their normalisation, and say what was chosen.

    `start` is what the initial weights take, if there are any.
    """
    known = start.bands if start else None
    wanted = config.data.bands or (known.numbers if known else None)
    numbers = survey.numbers(wanted)
    if numbers is None:
        _check_normalisation(config, 3)
        return config, survey.describe(None)
    if start and start.channels not in (3, len(numbers)):
        raise SettingsError(
            f"model.init={config.model.init} takes {start.channels} bands, and data.bands gives "
            f"{len(numbers)}. List {start.channels}."
        )
    value_range = config.data.value_range or (known and known.value_range)
    bands = Bands(numbers, value_range or survey.value_range(numbers))
    mean, std = survey.mean_and_std(bands)
    lines = survey.describe(bands)
    chosen: dict[str, Any] = {"data.bands": numbers, "data.value_range": bands.value_range}
    if start:  # The weights have learnt with their own normalisation.
        mean[: start.channels] = start.mean[: len(mean)]
        std[: start.channels] = start.std[: len(std)]
    if start and start.channels < len(numbers):
        lines.append(
            f"{'':<11}the weights see bands {listed(numbers[:3])} as red, green and blue, so list "
            "those first. All layers train, for the first must learn to see the others"
        )
        chosen |= {"model.trained_blocks": None, "model.freeze_patch_embedding": False}
    chosen |= {"model.mean": mean, "model.std": std}
    free = {key: value for key, value in chosen.items() if key not in typed}
    # A typed null asks for the choice to be made.
    free |= {key: chosen[key] for key in READING if flatten(config)[key] is None}
    config = with_settings(config, free)
    _check_normalisation(config, len(numbers))
    is_frozen = config.model.trained_blocks or config.model.freeze_patch_embedding
    if start and start.channels < len(numbers) and is_frozen:
        raise SettingsError(
            f"With a frozen first layer, the model would never see band {numbers[3]}. Leave out "
            "model.trained_blocks and model.freeze_patch_embedding, or list three data.bands."
        )
    return config, lines


def with_bands_of_branch(config: Config, survey: Survey) -> tuple[Config, list[str]]:
    """A branch keeps its channels and any range. One of 8-bit RGB may meet other images here."""
    given = ModelSpec.of_run(config).model_input
    bands = survey.bands_for(given, None, config.data.value_range)
    if bands and not given.bands:
        config = with_settings(config, dict(zip(READING, bands, strict=True)))
    return config, survey.describe(ModelSpec.of_run(config).model_input.bands)


def _check_normalisation(config: Config, channels: int) -> None:
    for key, values in {"mean": config.model.mean, "std": config.model.std}.items():
        if len(values) != channels:
            raise SettingsError(
                f"model.{key}={values} must have {channels} numbers, one for each channel."
            )


def check_new_data(config: Config, typed: list[str]) -> None:
    has_images = config.data.root or "data.builtin" in typed
    if config.recipe.startswith("imagenet") and not has_images:
        raise SettingsError(
            f"recipe={config.recipe} has no images, since ImageNet cannot be downloaded. Add "
            "data.root=FOLDER, or data.root=synthetic to measure the speed alone."
        )


def check_new_model(config: Config) -> None:
    """Catch what would train, but not as the user means it. A run that has begun goes on."""
    model = config.model
    check_architecture(model)
    if model.init is None and model.name != architecture(model):
        raise SettingsError(
            f"model.name={model.name} names pretrained weights, but would train from random ones. "
            f"Type model.init={model.name} to start from them, or model.name={architecture(model)}."
        )
    if model.init is None and model.trained_blocks is not None:
        raise SettingsError(
            f"recipe={config.recipe} with model.trained_blocks={model.trained_blocks} would freeze "
            "random weights. Add pretrained ones, such as model.init=facebook/dinov2-small."
        )


def check_new_size(config: Config, typed: list[str], log: Log) -> None:
    model = config.model
    problem = size_problem(architecture(model), timm_arguments(model), model.image_size)
    if problem and model.init and "model.image_size" in typed:
        raise SettingsError(problem)
    if problem and log.is_first:
        log.warning(f"{problem} As it is, the model never sees two edges of each view.")


def with_possible_patch_drop(
    config: Config, backbone: nn.Module, typed: list[str], log: Log
) -> Config:
    """Only timm's plain ViT can drop patches. Ignore a recipe's value; refuse a typed one."""
    model = config.model
    if not model.patch_drop or is_vit(backbone):
        return config
    if "model.patch_drop" in typed:
        raise SettingsError(
            f"model.patch_drop={model.patch_drop} needs timm's VisionTransformer, which "
            f"model.name={model.name} is not. Set model.patch_drop=0."
        )
    log.info(
        f"model.name={model.name} is not timm's plain VisionTransformer, so it trains on all "
        f"patches, without the recipe's model.patch_drop={model.patch_drop} and its savings."
    )
    return with_settings(config, {"model.patch_drop": 0.0})


def with_possible_start(config: Config, backbone: nn.Module, typed: list[str]) -> Config:
    """Ignore a recipe's structured start where it has no place, and refuse a typed one."""
    model = config.model
    if not model.structured_start or (can_be_structured(backbone) and not model.init):
        return config
    if "model.structured_start" in typed:
        raise SettingsError(
            "model.structured_start=true needs timm's plain VisionTransformer, and no model.init. "
            "Leave it out."
        )
    return with_settings(config, {"model.structured_start": False})


def structure_start(backbone: nn.Module, config: Config, images: Source, host: HostChannel) -> None:
    """Rank 0 does the work, so that every rank and every layout has the same start."""
    given = ModelSpec.of_run(config).model_input

    def structured() -> dict[str, Any]:
        some = sample(images, WHITENING_IMAGES, config.seed)
        views: list[torch.Tensor] = []
        for number in range(len(some)):
            host.working_alone()
            views += read_each(some, given.view, [number])[0].values()
        if not views:
            raise RunError(
                f"None of {len(some):,} images could be read. `simclr inspect` says why."
            )
        pixels = to_unit_range(torch.stack(views), torch.float64)
        structure(backbone, normalise(pixels, given.mean, given.std), config.seed)
        return dict(backbone.state_dict())

    backbone.load_state_dict(host.from_first_rank(structured))


def small_views(config: Config, backbone: Any) -> Crops | None:
    views = config.views
    if not views.small:
        return None
    if not (is_vit(backbone) and type(backbone.patch_embed) is PatchEmbed):
        raise SettingsError(
            f"views.small={views.small} needs timm's plain VisionTransformer, which "
            f"model.name={config.model.name} is not. Set views.small=0, and raise views.large."
        )
    patch = backbone.patch_embed.patch_size[0]
    large = config.model.image_size
    size = views.small_size or max(1, round(SMALL_SIDE * large / patch)) * patch
    possible = range(patch, large - patch + 1, patch)
    if size not in possible:
        nearest = sorted(sorted(possible, key=lambda each: abs(each - size))[:2])
        cure = " or ".join(f"views.small_size={each}" for each in nearest) or "views.small=0"
        raise SettingsError(
            f"Small views of {size} px must be whole patches of {patch} px, and fewer than "
            f"model.image_size={large} has. Use {cure}."
        )
    return Crops(views.small, size, views.small_area)


def with_blocks_that_fit(config: Config, backbone: nn.Module, images: int) -> Config:
    wanted = config.model.trained_blocks
    if wanted is None:
        return config
    blocks = len(stem_and_blocks(backbone)) - 1
    if wanted == "auto":
        share = max(share for least, share in AUTO_BLOCKS.items() if images >= least)
        return with_settings(config, {"model.trained_blocks": max(1, round(share * blocks))})
    if int(wanted) > blocks:
        raise SettingsError(
            f"model.trained_blocks={wanted} exceeds the model's {blocks} blocks. "
            "Use model.trained_blocks=null to train all of it."
        )
    return config
