"""The settings of training: the type, default, rule, help text and role of each."""

from dataclasses import dataclass
from typing import Any

from simclr.config.fields import (
    ABOVE_0,
    ARGUMENTS,
    AT_LEAST_0,
    AT_LEAST_2,
    AUTO_OR_ABOVE_0,
    AUTO_OR_BOOL,
    AUTO_OR_COUNT,
    BANDS,
    COLUMN,
    CROP,
    DEVIATIONS,
    MEANS,
    SEED,
    SHARE,
    SHARE_ABOVE_0,
    TILE,
    VALUE_RANGE,
    Role,
    from_0_to,
    group,
    one_of,
    setting,
)

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# The backend of each value of `device`. They are named as text, so that nothing imports torch yet.
BACKENDS = {
    "cpu": "simclr.distributed.backends.cpu:CpuBackend",
    "cuda": "simclr.distributed.backends.cuda:CudaBackend",
    "xla": "simclr.distributed.backends.xla:XlaBackend",
}


WEIGHTS = Role.SHAPES_WEIGHTS
SCORE = Role.SHAPES_SCORE
ADJUSTABLE = Role.ADJUSTABLE
COMMAND = Role.PER_COMMAND


FEW_SKIPPED = 10  # So many bad files stop no small collection, unless they are over a fifth of it.


@dataclass(frozen=True)
class DataConfig:
    root: str | None = setting(
        None,
        "The images: a folder, file, zip, list, array, Parquet or shards. `synthetic` is noise",
        is_path=True,
    )
    val_root: str | None = setting(
        None, "Labelled validation images that lie elsewhere", is_path=True
    )
    builtin: str = setting(
        "sample", "The images to use without `data.root`", one_of("sample", "eurosat", "cifar10")
    )
    folders: str = setting(
        "auto",
        "What subfolders mean. auto works out which are classes, splits, masks or batches",
        one_of("auto", "classes", "nothing"),
    )
    path_column: int | str | None = setting(
        None, "A table's column of images. null guesses it", COLUMN
    )
    label_column: int | str | None = setting(
        None, "A table's column of labels. null guesses it", COLUMN, ADJUSTABLE
    )
    split_column: int | str | None = setting(
        None, "A table's column of splits. null guesses it", COLUMN
    )
    group_column: int | str | None = setting(
        None, "A table's column of patients or other groups. null guesses it", COLUMN, ADJUSTABLE
    )
    label_type: str = setting(
        "auto",
        "Whether a label is one class, several tags or a number",
        one_of("auto", "classes", "tags", "numbers"),
        ADJUSTABLE,
    )
    # As `Any`, since OmegaConf takes no list in a union.
    bands: Any = setting(None, "The bands to use. null lets a new run choose them", BANDS, WEIGHTS)
    value_range: list[float] | None = setting(
        None, "Black and white in images of more than 8 bits. A new run measures them", VALUE_RANGE
    )
    tile: int | str = setting(
        "auto",
        "The side of a tile, in pixels. auto cuts slides and large scenes at 256, and none keeps "
        "each file one image",
        TILE,
    )
    pixel_size: float | None = setting(
        None, "The scale of tiles: metres a pixel for scenes, and microns for slides", ABOVE_0
    )
    max_pixels: int = setting(500_000_000, "Larger images count as unreadable", ABOVE_0)
    max_skipped: float | None = setting(
        None, "The share of images that may be unreadable. null is 1%, or a few", SHARE, ADJUSTABLE
    )
    workers: int | str = setting("auto", "Loader processes for each rank", AUTO_OR_COUNT, COMMAND)

    def skips_too_many(self, skipped: int, images: int) -> bool:
        if self.max_skipped is not None:
            return skipped > self.max_skipped * images
        return skipped > max(0.01 * images, min(FEW_SKIPPED, images / 5))


@dataclass(frozen=True)
class AugmentConfig:
    min_crop_area: float = setting(0.08, "The least share of an image in a view", SHARE_ABOVE_0)
    keep_aspect: bool = setting(
        False, "Keep views near square, as torchvision does. false squeezes those of long images"
    )
    upright: bool = setting(
        True, "Whether images have an up and a down. false adds vertical flips and quarter turns"
    )
    flip_p: float = setting(0.5, "The chance of a horizontal flip", SHARE)
    jitter_p: float = setting(0.8, "The chance of colour jitter", SHARE)
    brightness: float = setting(0.4, "The strength of jitter in brightness", AT_LEAST_0)
    contrast: float = setting(0.4, "The strength of jitter in contrast", AT_LEAST_0)
    saturation: float = setting(0.4, "The strength of jitter in saturation", AT_LEAST_0)
    hue: float = setting(0.1, "The largest shift of hue, in turns", from_0_to(0.5))
    band_gain: float = setting(
        0.1, "The strength of jitter in each band's gain, for other bands than RGB", SHARE
    )
    grey_p: float = setting(0.2, "The chance that a view turns grey", SHARE)
    blur_p: float = setting(0.5, "The chance of a Gaussian blur", SHARE)
    min_blur_sigma: float = setting(0.1, "The weakest blur, in pixels", ABOVE_0)
    max_blur_sigma: float = setting(2.0, "The strongest blur, in pixels", ABOVE_0)


@dataclass(frozen=True)
class ViewsConfig:
    large: int = setting(2, "How many large views an image gives", AT_LEAST_2)
    large_size: int | None = setting(
        None, "The side of a large view, in pixels. null is model.image_size", AT_LEAST_2
    )
    small: int = setting(0, "How many small views an image also gives (multi-crop)", AT_LEAST_0)
    small_size: int | None = setting(
        None,
        "The side of a small view, in pixels. null is 3/7 of a large one's, in whole patches",
        AT_LEAST_2,
    )
    small_area: float = setting(0.4, "The largest share of an image in a small view", SHARE_ABOVE_0)


@dataclass(frozen=True)
class ModelConfig:
    name: str = setting("vit_small_patch16_224", "A timm architecture", role=WEIGHTS)
    image_size: int = setting(224, "The side of the model's input, in pixels", AT_LEAST_2, WEIGHTS)
    patch_size: int | None = setting(
        None, "The side of a ViT's patches. null keeps timm's own", ABOVE_0, WEIGHTS
    )
    depth: int | None = setting(
        None, "The number of a ViT's blocks. model.init is cut to its first ones", ABOVE_0, WEIGHTS
    )
    width: int | None = setting(
        None, "The width of a ViT's tokens. null keeps timm's own", ABOVE_0, WEIGHTS
    )
    heads: int | None = setting(
        None, "The number of a ViT's attention heads. null keeps timm's own", ABOVE_0, WEIGHTS
    )
    drop_path: float = setting(0.0, "The rate of stochastic depth", SHARE)
    patch_drop: float = setting(0.0, "The share of patches left out early on", from_0_to(0.9))
    freeze_patch_embedding: bool = setting(
        False,
        "Keep the patch embedding as it starts, which steadies a ViT's training",
        role=WEIGHTS,
    )
    structured_start: bool = setting(
        False,
        "Start a ViT with whitened patches, mimetic attention and sin-cos positions",
        role=WEIGHTS,
    )
    init: str | None = setting(None, "Pretrained weights to start from", role=WEIGHTS, is_path=True)
    trained_blocks: int | str | None = setting(
        None,
        "How many of the last blocks train. auto follows the number of images, and null is all",
        AUTO_OR_ABOVE_0,
        WEIGHTS,
    )
    # As `Any`, since OmegaConf cannot merge an override into an optional dict that is None.
    timm_arguments: Any = setting(
        None, "Any other arguments for timm.create_model", ARGUMENTS, WEIGHTS
    )
    mean: list[float] = setting(
        IMAGENET_MEAN, "The mean that is subtracted from each channel", MEANS, WEIGHTS
    )
    std: list[float] = setting(
        IMAGENET_STD, "The deviation that divides each channel", DEVIATIONS, WEIGHTS
    )


@dataclass(frozen=True)
class ProjectorConfig:
    hidden_layers: int = setting(
        2, "The number of hidden layers, each with BatchNorm and ReLU", AT_LEAST_0, WEIGHTS
    )
    hidden_dim: int = setting(4096, "The width of the hidden layers", ABOVE_0, WEIGHTS)
    output_dim: int = setting(256, "The width of what the loss compares", ABOVE_0, WEIGHTS)
    sees_patches: bool = setting(
        False, "Also give the projector a ViT's mean patch token, as the readout gets", role=WEIGHTS
    )
    warmup: float = setting(
        0.0, "The share of the schedule in which the projector trains alone", from_0_to(0.5)
    )
    lr_scale: float = setting(
        1.0, "The projector's learning rate, as a multiple of optim.lr", ABOVE_0, WEIGHTS
    )


@dataclass(frozen=True)
class LossConfig:
    temperature: float = setting(0.1, "The temperature of NT-Xent", ABOVE_0)
    backbone_share: float = setting(
        0.0, "The share of the loss that compares the backbone's own features", from_0_to(0.9)
    )


@dataclass(frozen=True)
class OptimConfig:
    name: str = setting(
        "adamw", "The optimizer: adamw, muon, or a first-order one of timm's", role=WEIGHTS
    )
    lr: float = setting(
        1e-3, "The peak learning rate. Unless set, it follows the run's choice of batch", AT_LEAST_0
    )
    weight_decay: float = setting(
        0.1, "The weight decay. In pretraining, it applies to every parameter", AT_LEAST_0
    )
    warmup: float = setting(0.1, "The share of the schedule before its cosine decay", SHARE)
    clip_grad_norm: float = setting(0.0, "The largest gradient norm. 0 is no limit", AT_LEAST_0)


@dataclass(frozen=True)
class InferenceConfig:
    micro_batch_size: int | str = setting(
        "auto", "How many images a process puts through at once", AUTO_OR_ABOVE_0, COMMAND
    )
    precision: str = setting(
        "auto",
        "The precision. auto is the device's best",
        one_of("auto", "bf16", "fp16", "fp32", "fp64"),
    )


@dataclass(frozen=True)
class TrainConfig(InferenceConfig):
    batch_size: int = setting(
        256,
        "The images of one step, over all processes. Unless set, it follows the devices",
        AT_LEAST_2,
    )
    epochs: int | str = setting(
        100, "The length of the schedule. auto follows the number of images", AUTO_OR_ABOVE_0
    )
    steps: int | None = setting(None, "The length in steps, which wins over epochs", ABOVE_0)
    stop_at_step: int | None = setting(
        None, "Save and exit at this step, leaving the schedule as it is", AT_LEAST_0, COMMAND
    )
    compile: bool | str = setting(
        "auto", "Use torch.compile. auto uses it for long runs on GPUs", AUTO_OR_BOOL, COMMAND
    )
    activation_checkpointing: bool = setting(
        False, "Save memory by running each block again in the backward pass", role=COMMAND
    )


@dataclass(frozen=True)
class PretrainConfig(TrainConfig):
    steps: int | None = setting(
        None, "The length in steps, which wins over epochs. 0 fits the readout alone", AT_LEAST_0
    )
    minutes: float | None = setting(
        None, "A time budget for the command, which chooses the model and train.steps once", ABOVE_0
    )
    readout_images: int = setting(
        4000, "The most images that fit the readout. Unless set, it follows the time", AT_LEAST_2
    )
    readout_keeps_own: bool = setting(
        False, "Add the backbone's own features to the readout's. It helps on everyday photos"
    )


@dataclass(frozen=True)
class LaunchConfig:
    nproc: int | None = setting(
        None, "Processes on this host. null is one for each GPU, or one on a CPU", ABOVE_0, COMMAND
    )
    timeout: float = setting(
        600.0, "Seconds that ranks may take to meet, or go without progress", ABOVE_0, COMMAND
    )


@dataclass(frozen=True)
class LogConfig:
    every: int = setting(20, "Steps between lines of metrics", ABOVE_0, ADJUSTABLE)
    report: bool = setting(True, "Write report.html at the end of pretraining", role=ADJUSTABLE)
    wandb: str | None = setting(None, "A Weights & Biases project to log to", role=ADJUSTABLE)


@dataclass(frozen=True)
class MonitorConfig:
    """The `eval` keys of a pretraining run. Those of `simclr eval` are in EvalCommandConfig."""

    every: int | str = setting(
        "auto",
        "Steps between scores, or 0. auto keeps them to a small share of the time",
        AUTO_OR_COUNT,
        ADJUSTABLE,
    )
    max_images: int = setting(
        20_000, "The most images of a split in a score", AT_LEAST_2, ADJUSTABLE
    )
    # As `Any`, since OmegaConf takes no 1 for a float in a union.
    crop_fraction: Any = setting(
        "whole",
        "What the backbone sees: the whole image, or this share of its shorter side",
        CROP,
        ADJUSTABLE,
    )


@dataclass(frozen=True)
class CheckpointConfig:
    every: int | str = setting(
        "auto",
        "Steps between saves, or 0. auto is 1,000, or rarer to stay under 0.5% of the time",
        AUTO_OR_COUNT,
        ADJUSTABLE,
    )
    minutes: float = setting(
        15.0, "Also save after so many minutes, unless 0", AT_LEAST_0, ADJUSTABLE
    )
    milestone_every: int = setting(
        0, "Steps between saves that are kept for good, or 0", AT_LEAST_0, ADJUSTABLE
    )
    keep: int = setting(3, "How many of the newest checkpoints are kept", ABOVE_0, ADJUSTABLE)


@dataclass(frozen=True)
class KnnConfig:
    neighbours: int = setting(20, "How many of the nearest labelled images vote", ABOVE_0, SCORE)
    temperature: float = setting(0.07, "A vote weighs exp(cosine / this)", ABOVE_0, SCORE)


@dataclass(frozen=True)
class HardwareConfig:
    device: str = setting(
        "auto",
        "The kind of device. auto takes a GPU if there is one",
        one_of("auto", *BACKENDS),
        COMMAND,
    )
    launch: LaunchConfig = group(LaunchConfig)


@dataclass(frozen=True)
class LoopConfig(HardwareConfig):
    """What every command has that trains."""

    data: DataConfig = group(DataConfig)
    seed: int = setting(0, "The seed of the initial weights, the order and the augmentations", SEED)
    run_dir: str | None = setting(
        None, "The run folder, or its URL. null names one under runs/", role=COMMAND, is_path=True
    )
    profile: bool = setting(False, "Write a profiler's trace of a few steps", role=COMMAND)
    augment: AugmentConfig = group(AugmentConfig)
    optim: OptimConfig = group(OptimConfig)
    train: TrainConfig = group(TrainConfig)
    log: LogConfig = group(LogConfig)
    checkpoint: CheckpointConfig = group(CheckpointConfig)


@dataclass(frozen=True)
class Config(LoopConfig):
    """The settings of `simclr train`."""

    train: PretrainConfig = group(PretrainConfig)
    recipe: str = setting(
        "demo", "A set of defaults. It is adapt with model.init, or else folder with data.root"
    )
    resume: str = setting(
        "auto",
        "`auto` continues the run, `never` starts afresh, and a path branches from there",
        role=COMMAND,
        is_path=True,
    )
    views: ViewsConfig = group(ViewsConfig)
    model: ModelConfig = group(ModelConfig)
    projector: ProjectorConfig = group(ProjectorConfig)
    loss: LossConfig = group(LossConfig)
    eval: MonitorConfig = group(MonitorConfig)
