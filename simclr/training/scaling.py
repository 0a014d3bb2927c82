"""A new run's batch, learning rate and length, from its recipe, its images and its devices.

docs/hardware.md has the measurements behind these rules.
"""

import math
from typing import Any, NamedTuple, TypeVar

from simclr.config.schema import Config, LoopConfig
from simclr.config.settings import flatten, with_settings
from simclr.errors import SettingsError
from simclr.reporting.log import Log

Trains = TypeVar("Trains", bound=LoopConfig)

WIDELY_DIVISIBLE = 48  # 1, 2, 3, 4, 6, 8 and 16 processes can share a multiple of this.
ADAPT_BATCH = 48  # The learning rate and the length of recipe=adapt are for this batch.
LARGEST_MEASURED_BATCH = 1536
# With train.epochs=auto, training sees this many images times the square root of their number.
AUTO_LENGTH = 200
MAX_ADDED_EPOCHS = 100  # A run is not lengthened beyond this only to keep its devices busy.


class Devices(NamedTuple):
    """A run's devices, one for each rank, and how much work each needs to be busy."""

    ranks: int = 1
    least_images: int = 1  # in a step
    ample_images: int = 1
    least_steps: int = 0

    @classmethod
    def of(cls, device: str, ranks: int) -> "Devices":
        if device == "cpu":
            return cls(ranks, least_images=8, ample_images=8)
        return cls(ranks, least_images=32, ample_images=64, least_steps=2000)


class Choice(NamedTuple):
    settings: dict[str, Any]
    reason: str

    def __str__(self) -> str:
        made = " ".join(
            f"{key}={str(value).lower()}"
            for key, value in self.settings.items()
            if value is not None
        )
        return f"{'chosen':<11}{made}: {self.reason}"


def scale_new_run(
    config: Config, typed: list[str], images: int, devices: Devices, log: Log
) -> Config:
    """Only `adapt` also follows a typed batch, since only there have the rules been measured."""
    batch = config.train.batch_size
    tuned_for = min(batch, ADAPT_BATCH) if config.recipe == "adapt" else batch
    return scale(config, typed, images, devices, log, tuned_for)


def scale(
    config: Trains, typed: list[str], images: int, devices: Devices, log: Log, tuned_for: int = 0
) -> Trains:
    """Choose what the user has not typed, and say why.

    The learning rate and the length in `config` suit a batch of `tuned_for`, or else its own.
    """
    tuned_for = tuned_for or config.train.batch_size

    def choose(choice: Choice) -> None:
        nonlocal config
        ((key, value),) = choice.settings.items()
        before = flatten(config)[key]
        if value != before and (key not in typed or before == "auto"):
            config = with_settings(config, choice.settings)
            if choice.reason:
                log.info(str(choice))

    if images >= max(2, devices.ranks):
        choose(_batch(config.train.batch_size, images, devices))
    check_batch(config.train.batch_size, devices.ranks, images)
    growth = config.train.batch_size / tuned_for
    choose(_learning_rate(config.optim.lr, growth))
    choose(_epochs(config, growth, images, devices))
    enough = images // devices.least_images
    if devices.ranks > max(1, enough) and log.is_first:
        log.warning(
            f"{images:,} images are too few for {devices.ranks} devices, which each need "
            f"{devices.least_images} in a step to be busy. {max(1, enough)} would be about as fast."
        )
    return config


def _batch(of_recipe: int, images: int, devices: Devices) -> Choice:
    ranks = devices.ranks
    ample = min(devices.ample_images, LARGEST_MEASURED_BATCH // ranks)
    busy = max(devices.least_images, ample)
    shared = math.ceil((of_recipe if of_recipe <= images else batch_for_few(images)) / ranks)
    each = min(max(busy, shared), images // ranks)
    if each < busy or of_recipe > images:
        reason = f"{images:,} images fill no larger one"
    elif shared < busy:
        reason = f"each device needs {each} images to be busy"
    else:
        reason = f"{ranks} processes can share it evenly"
    return Choice({"train.batch_size": each * ranks}, reason)


def _learning_rate(lr: float, growth: float) -> Choice:
    if growth <= 1:
        return Choice({"optim.lr": lr * growth}, "it shrinks with the batch")
    grown = float(f"{lr * math.sqrt(growth):.2g}")
    return Choice({"optim.lr": grown}, "it grows with the square root of the batch")


def _epochs(config: LoopConfig, growth: float, images: int, devices: Devices) -> Choice:
    train = config.train
    of_recipe = AUTO_LENGTH / math.sqrt(images) if train.epochs == "auto" else int(train.epochs)
    epochs = max(1, round(of_recipe * math.sqrt(max(1, growth))))
    reason = f"it suits {images:,} images in batches of {train.batch_size:,}"
    if train.steps or (isinstance(config, Config) and config.train.minutes):
        # The epochs then decide nothing, and only need a value that can be stored.
        return Choice({"train.epochs": max(1, round(of_recipe))}, "")
    steps_per_epoch = images // train.batch_size
    busy = min(math.ceil(devices.least_steps / steps_per_epoch), MAX_ADDED_EPOCHS)
    if busy > epochs:
        epochs = busy
        reason = f"such devices take {busy * steps_per_epoch:,} steps in little time"
    return Choice({"train.epochs": epochs}, reason)


def batch_for_few(images: int) -> int:
    """The largest batch that so many images fill, and that many numbers of processes can share."""
    return images // WIDELY_DIVISIBLE * WIDELY_DIVISIBLE or 1 << (images.bit_length() - 1)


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
