"""The rules for a new run's model: what its initial weights, its bands and its family allow."""

from simclr.config.schema import Config
from simclr.config.settings import Settings, flatten
from simclr.data.bands import listed
from simclr.errors import SettingsError
from simclr.model.backbone import TIMM_ARGUMENTS, outline, patch_size, stem_and_blocks
from simclr.model.encoder import has_plain_blocks, is_vit
from simclr.model.structured_start import can_be_structured
from simclr.plan.facts import Choice, Facts

# With model.trained_blocks=auto, this share of the blocks trains from so many images on.
AUTO_BLOCKS = {0: 1 / 3, 2_000: 0.6, 100_000: 0.75}


def architecture_of_start(config: Config, facts: Facts) -> list[Choice]:
    if (start := facts.start) is None:
        return []
    arguments = start.arguments
    theirs = {ours: arguments.get(name) for ours, name in TIMM_ARGUMENTS.items()}
    del theirs["drop_path"]
    patch = patch_size(start.architecture, arguments)
    size = start.preprocessing.size
    if config.model.image_size < size:
        size = max(1, round(config.model.image_size / patch)) * patch
    others = arguments.keys() - {*TIMM_ARGUMENTS.values(), "img_size", "in_chans"}
    theirs |= {
        "name": start.architecture,
        "patch_size": theirs["patch_size"] and patch,
        "image_size": size,
        "timm_arguments": {name: arguments[name] for name in sorted(others)} or None,
        "mean": start.preprocessing.mean,
        "std": start.preprocessing.std,
    }
    settings = {f"model.{key}": value for key, value in theirs.items()}
    return [Choice(settings, "model.init has it so", is_announced=False)]


def bands(config: Config, facts: Facts) -> list[Choice]:
    if facts.bands is None:
        return []
    numbers, value_range = facts.bands
    measured: Settings = {"data.bands": numbers, "data.value_range": value_range}
    mean = list(facts.band_means)
    std = list(facts.band_deviations)
    start = facts.start.preprocessing if facts.start else None
    if start:  # The weights have learnt with their own normalisation.
        mean[: start.channels] = start.mean[: len(mean)]
        std[: start.channels] = start.std[: len(std)]
    if mean:  # A branch has measured none, and keeps its own.
        measured |= {"model.mean": mean, "model.std": std}
    choices = [Choice(measured, "the images have it so", is_announced=False)]
    if start and start.channels not in (3, len(numbers)):
        raise SettingsError(
            f"model.init={config.model.init} takes {start.channels} bands, and data.bands gives "
            f"{len(numbers)}. List exactly {start.channels} in data.bands."
        )
    if start and start.channels < len(numbers):
        unfrozen = {"model.trained_blocks": None, "model.freeze_patch_embedding": False}
        if any(key in facts.stated and flatten(config)[key] for key in unfrozen):
            raise SettingsError(
                f"With a frozen first layer, the model would never see band {numbers[3]}. Leave "
                "out model.trained_blocks and model.freeze_patch_embedding, or list three "
                "data.bands."
            )
        reason = (
            f"the weights see bands {listed(numbers[:3])} as red, green and blue, so list those "
            "first. All layers train, for the first must learn to see the others"
        )
        choices.append(Choice(unfrozen, reason))
    return choices


def patch_drop(config: Config, facts: Facts) -> list[Choice]:
    model = config.model
    if not model.patch_drop or is_vit(outline(model)):
        return []
    reason = f"model.name={model.name} is not timm's plain VisionTransformer"
    if "model.patch_drop" in facts.stated:
        raise SettingsError(f"No patches can be dropped: {reason}. Set model.patch_drop=0.")
    return [Choice({"model.patch_drop": 0.0}, f"{reason}, so it trains on all patches")]


def parts_for_vits(config: Config, facts: Facts) -> list[Choice]:
    """A recipe's parts are left out where the backbone cannot have them."""
    model = config.model
    needs = {}
    if model.structured_start and (model.init or not can_be_structured(outline(model))):
        needs["model.structured_start"] = "timm's plain VisionTransformer, and no model.init"
    if config.projector.sees_patches and not has_plain_blocks(outline(model)):
        needs["projector.sees_patches"] = "a plain ViT or DINOv3"
    if stated := sorted(needs.keys() & facts.stated):
        raise SettingsError(f"{stated[0]}=true needs {needs[stated[0]]}. Leave it out.")
    return [Choice({key: False}, f"it needs {needs[key]}", is_announced=False) for key in needs]


def trained_blocks(config: Config, facts: Facts) -> list[Choice]:
    if (wanted := config.model.trained_blocks) is None:
        return []
    blocks = len(stem_and_blocks(outline(config.model))) - 1
    if wanted != "auto" and int(wanted) > blocks:
        raise SettingsError(
            f"model.trained_blocks={wanted} exceeds the model's {blocks} blocks. "
            "Use model.trained_blocks=null to train all of it."
        )
    share = max(share for least, share in AUTO_BLOCKS.items() if facts.images >= least)
    chosen = {"model.trained_blocks": max(1, round(share * blocks))}
    return [
        Choice(
            chosen,
            f"training this many of its {blocks} blocks suits {facts.images:,} images",
            is_announced=not config.train.minutes,
        )
    ]
