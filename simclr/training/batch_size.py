"""Fitting the batch to the number of images and of processes."""

from simclr.config import LoopConfig
from simclr.errors import SettingsError
from simclr.reporting.log import Log

WIDELY_DIVISIBLE = 48  # by 1, 2, 3, 4, 6, 8 and 16 processes


def shrink_batch(config: LoopConfig, images: int, typed: list[str], log: Log) -> None:
    """From the image count alone, so that the run stays the same on any hardware."""
    before = config.train.batch_size
    if images >= before or images < 2 or "train.batch_size" in typed:
        return
    batch = images // WIDELY_DIVISIBLE * WIDELY_DIVISIBLE or 2 ** (images.bit_length() - 1)
    config.train.batch_size = batch
    note = f"With only {images:,} images, the batch shrinks from {before} to {batch}"
    if "optim.lr" not in typed:
        config.optim.lr *= batch / before
        note += f", and the learning rate to {config.optim.lr:.3g}"
    log.info(f"{note}.")


def check_batch(batch_size: int, world_size: int, images: float = float("inf")) -> None:
    if images < max(2, world_size):
        raise SettingsError(
            f"There are only {images} images. Training needs two, and one for each process."
        )
    below = int(min(batch_size, images)) // world_size * world_size
    sizes = " or ".join(str(size) for size in (below, below + world_size) if 2 <= size <= images)
    if batch_size > images:
        raise SettingsError(
            f"train.batch_size={batch_size} exceeds the {images} images. "
            f"Use train.batch_size={sizes} or less, or leave it out."
        )
    if batch_size % world_size:
        raise SettingsError(
            f"{world_size} processes cannot share train.batch_size={batch_size} evenly. "
            f"Use train.batch_size={sizes}, or a number of processes that divides it."
        )
