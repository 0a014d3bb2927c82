"""A model spec: everything but the weights that is needed to rebuild a timm model and feed it."""

from dataclasses import dataclass, replace
from typing import Any

import timm
from torch import nn

from simclr.config.schema import Config
from simclr.data.images.picture import Bands
from simclr.data.preprocessing import Preprocessing
from simclr.errors import SettingsError
from simclr.model.backbone import (
    architecture,
    has_fixed_size,
    patch_size,
    seeded,
    size_problem,
    timm_arguments,
)


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    arguments: dict[str, Any]
    preprocessing: Preprocessing

    @classmethod
    def of_run(cls, config: Config) -> "ModelSpec":
        model = config.model
        bands = None
        if numbers := config.data.bands:
            every = list(range(1, len(model.mean) + 1))
            bands = Bands(every if numbers == "all" else numbers, config.data.value_range)
        preprocessing = Preprocessing(model.image_size, 1, model.mean, model.std, bands=bands)
        preprocessing = preprocessing.cropping(config.eval.crop_fraction)
        if config.data.tile != "none":
            preprocessing = preprocessing.cutting(config.data.tile, config.data.pixel_size)
        return cls(architecture(model), timm_arguments(model), preprocessing)

    @classmethod
    def of_description(cls, description: dict[str, Any]) -> "ModelSpec":
        """Build the spec from the content of timm's config.json."""
        recorded = description["pretrained_cfg"]
        channels, height, width = recorded["input_size"]
        if height != width:
            raise SettingsError(
                f"These weights take inputs of {channels}x{height}x{width}, which are not square. "
                "Use weights for square images."
            )
        bands = None
        if "bands" in description or channels != 3:
            numbers = description.get("bands", list(range(1, channels + 1)))
            bands = Bands(numbers, description.get("value_range"))
        preprocessing = Preprocessing(
            height,
            recorded.get("crop_pct") or 0.875,
            list(recorded["mean"]),
            list(recorded["std"]),
            recorded.get("interpolation", "bicubic"),
            recorded.get("crop_mode", "center"),
            bands,
            has_only_a_range=description.get("has_only_a_range", False),
        ).cutting(description.get("tile"), description.get("pixel_size"))
        arguments = dict(description.get("model_args") or {})
        arguments.pop("num_classes", None)
        return cls(description["architecture"], arguments, preprocessing)

    def at_size(self, size: int) -> "ModelSpec":
        """The same model for images of another size."""
        if problem := size_problem(self.architecture, self.arguments, size):
            raise SettingsError(problem)
        arguments = self.arguments
        if has_fixed_size(self.architecture) or "img_size" in arguments:
            arguments = arguments | {"img_size": size}
        return ModelSpec(self.architecture, arguments, replace(self.preprocessing, size=size))

    def but(self, **changes: Any) -> "ModelSpec":
        """The same model, with these fields of its preprocessing changed."""
        return replace(self, preprocessing=replace(self.preprocessing, **changes))

    def patch_box(self, image_size: tuple[int, int]) -> list[float]:
        """What the patches cover of an image. A model ignores pixels that fill no whole patch."""
        size = self.preprocessing.size
        share = 1 - size % patch_size(self.architecture, self.arguments) / size
        left, top, right, bottom = self.preprocessing.box(image_size)
        return [left, top, left + share * (right - left), top + share * (bottom - top)]

    def summary(self) -> str:
        preprocessing = self.preprocessing
        model = f"{self.architecture} at {preprocessing.size} px, {preprocessing.describe_crop()}"
        if preprocessing.channels > 4:
            return f"{model}, with {preprocessing.channels} channels"
        mean = " ".join(f"{each:.3g}" for each in preprocessing.mean)
        std = " ".join(f"{each:.3g}" for each in preprocessing.std)
        return f"{model}, mean {mean}, std {std}"

    def description(self, classes: list[str] | None = None) -> dict[str, Any]:
        """Return the content of timm's config.json."""
        defaults = timm.models.get_pretrained_cfg(self.architecture)
        preprocessing = self.preprocessing
        labels = {"label_names": classes} if classes else {}
        ours: dict[str, Any] = {}  # timm ignores these keys.
        if bands := preprocessing.bands:
            ours = {"bands": bands.numbers, "value_range": bands.value_range}
        if preprocessing.has_only_a_range:
            ours["has_only_a_range"] = True
        return {
            "architecture": self.architecture,
            "num_classes": len(classes or []),
            **labels,
            "model_args": self.arguments,
            **ours,
            **preprocessing.tiling,
            "pretrained_cfg": {
                "input_size": list(preprocessing.shape),
                "fixed_input_size": has_fixed_size(self.architecture),
                "interpolation": preprocessing.interpolation,
                "crop_pct": preprocessing.crop_fraction,
                "crop_mode": preprocessing.crop_mode,
                "mean": preprocessing.mean,
                "std": preprocessing.std,
                "num_classes": len(classes or []),
                "first_conv": defaults.first_conv if defaults else None,
                "classifier": defaults.classifier if defaults else None,
            },
        }

    def build(self, seed: int = 0, classes: int = 0) -> nn.Module:
        """Build an untrained model. Without classes, it is where a run with this seed starts."""
        try:
            with seeded(seed):
                return timm.create_model(self.architecture, num_classes=classes, **self.arguments)
        except (TypeError, ValueError, AssertionError, RuntimeError) as error:
            raise SettingsError(
                f"timm {timm.__version__} cannot build {self.architecture} with {self.arguments}: "
                f"{error}. Upgrade timm, or use other weights."
            ) from error
