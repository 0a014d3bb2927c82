"""The settings of each command."""

from dataclasses import dataclass
from typing import Any

from simclr.config.fields import (
    ABOVE_0,
    AT_LEAST_2,
    AUTO_OR_BOOL,
    BANDS,
    CROP,
    SEED,
    SHARE_ABOVE_0,
    VALUE_RANGE,
    Rule,
    group,
    one_of,
    setting,
)
from simclr.config.schema import (
    ADJUSTABLE,
    SCORE,
    WEIGHTS,
    Config,
    DataConfig,
    HardwareConfig,
    InferenceConfig,
    KnnConfig,
    LoopConfig,
)


@dataclass(frozen=True)
class WeightsConfig:
    """The `model` keys of the commands that take `weights`."""

    name: str | None = setting(None, "The timm architecture of a bare state dict", role=WEIGHTS)
    image_size: int | None = setting(
        None, "The side of an image, in pixels. null keeps that of the weights", AT_LEAST_2, WEIGHTS
    )


@dataclass(frozen=True)
class CropConfig:
    crop_fraction: Any = setting(
        None,
        "whole, or the share of an image's shorter side to see. null keeps that of the weights",
        CROP,
        ADJUSTABLE,
    )


@dataclass(frozen=True)
class BandsConfig:
    """The `data` keys of an export, which records them."""

    bands: Any = setting(None, "The bands to use. null keeps those of the weights", BANDS, WEIGHTS)
    value_range: list[float] | None = setting(
        None, "Black and white in deep images. null keeps those of the weights", VALUE_RANGE
    )


def _weights() -> Any:
    help = "A run, a folder or file of weights, or their hub id"
    return setting(None, help, role=SCORE, is_path=True)


def _features() -> Any:
    help = "The readout's features, or those that timm gives. auto takes a readout if there is one"
    return setting("auto", help, one_of("auto", "readout", "backbone"), SCORE)


def _label_fraction() -> Any:
    return setting(1.0, "The share of each class's labels to use", SHARE_ABOVE_0)


def _out(what: str, unless_given: str) -> Any:
    return setting(None, f"{what} to write. null is {unless_given}", role=SCORE, is_path=True)


@dataclass(frozen=True)
class EvalCommandConfig(LoopConfig):
    weights: str | None = _weights()
    features: str = _features()
    model: WeightsConfig = group(WeightsConfig)
    eval: CropConfig = group(CropConfig)
    out: str | None = _out("The file", "eval-PROTOCOL.json, in the run folder if there is one")
    protocol: str = setting("knn", "How the backbone is scored")
    preset: str | None = setting(None, "A published way to train the linear probe")
    baseline: bool = setting(
        False, "Also score the run's start, and the untrained backbone", role=SCORE
    )
    label_fraction: float = _label_fraction()
    layer_decay: float = setting(
        0.75, "In fine-tuning, a layer's learning rate over the next one's", SHARE_ABOVE_0
    )
    knn: KnnConfig = group(KnnConfig)

    @property
    def trains(self) -> bool:
        return self.protocol == "finetune" or self.preset is not None


@dataclass(frozen=True)
class FeaturesConfig(HardwareConfig):
    """What every command has that runs one backbone over images."""

    data: DataConfig = group(DataConfig)
    weights: str | None = _weights()
    features: str = _features()
    model: WeightsConfig = group(WeightsConfig)
    eval: CropConfig = group(CropConfig)
    train: InferenceConfig = group(InferenceConfig)


@dataclass(frozen=True)
class ReportConfig(FeaturesConfig):
    out: str | None = _out("The page", "report.html, in the run folder if there is one")


@dataclass(frozen=True)
class EmbedConfig(FeaturesConfig):
    out: str | None = _out("The .npz or .parquet file", "embeddings.npz")
    patches: bool = setting(False, "Also write each patch's features, and the box of all patches")


@dataclass(frozen=True)
class PredictConfig(FeaturesConfig):
    out: str | None = _out("The .csv file", "predictions.csv")


@dataclass(frozen=True)
class FineTuningBudget(InferenceConfig):
    minutes: float | None = setting(
        None, "The time that fine-tuning may take. null is 10, or none on a CPU", ABOVE_0
    )


@dataclass(frozen=True)
class ClassifyConfig(FeaturesConfig):
    out: str | None = _out("The folder", "classified")
    train: FineTuningBudget = group(FineTuningBudget)


@dataclass(frozen=True)
class NeighboursConfig(FeaturesConfig):
    out: str | None = _out("The folder", "neighbours")
    count: int = setting(
        5, "How many neighbours each image gets", Rule("from 1 to 100", lambda n: 1 <= n <= 100)
    )


@dataclass(frozen=True)
class CompareConfig(HardwareConfig):
    data: DataConfig = group(DataConfig)
    weights: list[str] | None = setting(None, "Runs and other weights, as A,B,C", is_path=True)
    features: str = _features()
    model: WeightsConfig = group(WeightsConfig)
    eval: CropConfig = group(CropConfig)
    out: str | None = _out("The file", "comparison.json")
    label_fraction: float = _label_fraction()
    seed: int = setting(0, "The seed of the folds and the samples", SEED)
    knn: KnnConfig = group(KnnConfig)
    train: InferenceConfig = group(InferenceConfig)


@dataclass(frozen=True)
class ExportConfig:
    data: BandsConfig = group(BandsConfig)
    weights: str | None = _weights()
    features: str = _features()
    model: WeightsConfig = group(WeightsConfig)
    eval: CropConfig = group(CropConfig)
    out: str | None = _out("The folder", "exported")
    format: str = setting("timm", "What loads the export", one_of("timm", "transformers", "onnx"))
    onnx: bool | str = setting(
        "auto", "Also write ONNX. auto does so if its extra is installed", AUTO_OR_BOOL
    )


@dataclass(frozen=True)
class InspectConfig(Config):
    out: str | None = _out("The folder", "inspection")


@dataclass(frozen=True)
class PackConfig:
    out: str | None = setting(None, "The folder to write, which must be given", is_path=True)
    short_side: int | None = setting(
        None, "Larger images are scaled down to this shorter side", ABOVE_0
    )
    images_per_shard: int = setting(1000, "The number of images in a shard", ABOVE_0)
    data: DataConfig = group(DataConfig)


SCHEMAS: dict[str, type[Any]] = {
    "train": Config,
    "inspect": InspectConfig,
    "pack": PackConfig,
    "eval": EvalCommandConfig,
    "compare": CompareConfig,
    "embed": EmbedConfig,
    "classify": ClassifyConfig,
    "predict": PredictConfig,
    "neighbours": NeighboursConfig,
    "export": ExportConfig,
    "report": ReportConfig,
    "check": HardwareConfig,
}
