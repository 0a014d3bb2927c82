"""A new run's batch size, learning rate and length follow its images and its devices.

They start from the recipe's values, which for recipe=folder are in from_scratch.py.
benchmarks/README.md has the measurements behind these rules.
"""

import math
from typing import NamedTuple

from simclr.config.schema import Config, LoopConfig
from simclr.plan.facts import Choice, Facts

WIDELY_DIVISIBLE = 48  # 1, 2, 3, 4, 6, 8 and 16 processes can share a multiple of this.
ADAPT_BATCH = 48  # The learning rate and the length of recipe=adapt are for this batch.
LARGEST_MEASURED_BATCH = 1536
# With train.epochs=auto, training sees this many images times the square root of their number.
AUTO_LENGTH = 200
MIN_READOUT_IMAGES, MIN_SCORED_IMAGES = 300, 200
MAX_ADDED_EPOCHS = 100  # A run is not lengthened beyond this only to keep its devices busy.


class Demand(NamedTuple):
    """How much work a device needs to be busy: the images of a step, and the steps of a run."""

    least_images: int = 1
    ample_images: int = 1
    least_steps: int = 0


def demand_of(device: str) -> Demand:
    """With under 64 images, a GPU would wait for its host. That is on paper, and not measured."""
    return Demand(8, 8) if device == "cpu" else Demand(32, 64, least_steps=2000)


def scale_to_devices(config: Config, facts: Facts) -> list[Choice]:
    """Only `adapt` also follows a stated batch, since only there have the rules been measured."""
    batch = config.train.batch_size
    tuned_for = min(batch, ADAPT_BATCH) if config.recipe == "adapt" else batch
    return _scale(config, facts, demand_of(facts.device), tuned_for)


def size_of_ending(config: Config, facts: Facts) -> list[Choice]:
    """The readout takes a small part of a run. Alone, it takes about a minute on a CPU."""
    train = config.train
    if train.minutes or (train.steps == 0 and facts.device != "cpu"):
        return []
    if train.steps == 0:
        few = {"train.readout_images": MIN_READOUT_IMAGES, "eval.max_images": MIN_SCORED_IMAGES}
        return [Choice(few, "more images would take a CPU several minutes")]
    seen = train.steps * train.batch_size if train.steps else int(train.epochs) * facts.images
    least = MIN_READOUT_IMAGES if config.model.init else MIN_READOUT_IMAGES // 4
    images = min(train.readout_images, max(least, seen // 5))
    return [Choice({"train.readout_images": images}, "the run is short", is_announced=False)]


def keep_batch_if_possible(config: LoopConfig, facts: Facts) -> list[Choice]:
    """A branch or a fine-tuning keeps its batch, as far as the images and the ranks allow."""
    return _scale(config, facts, Demand(), config.train.batch_size)


def _scale(config: LoopConfig, facts: Facts, demand: Demand, tuned_for: int) -> list[Choice]:
    batch = config.train.batch_size
    choices = []
    if "train.batch_size" not in facts.stated and facts.images >= max(2, facts.ranks):
        choices.append(_batch(batch, facts, demand))
        batch = choices[0].settings["train.batch_size"]
    growth = batch / tuned_for
    lr = _learning_rate(config.optim.lr, growth)
    return [*choices, lr, _epochs(config, batch, growth, facts.images, demand)]


def _batch(of_recipe: int, facts: Facts, demand: Demand) -> Choice:
    images = facts.images
    ranks = facts.ranks
    ample = min(demand.ample_images, LARGEST_MEASURED_BATCH // ranks)
    busy = max(demand.least_images, ample)
    shared = math.ceil((of_recipe if of_recipe <= images else batch_for_few(images)) / ranks)
    each = min(max(busy, shared), images // ranks)
    if each < busy or of_recipe > images:
        reason = f"{images:,} images cannot fill a larger batch"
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


def _epochs(config: LoopConfig, batch: int, growth: float, images: int, demand: Demand) -> Choice:
    train = config.train
    of_recipe = AUTO_LENGTH / math.sqrt(images) if train.epochs == "auto" else int(train.epochs)
    if train.steps is not None or (isinstance(config, Config) and config.train.minutes):
        stored = {"train.epochs": max(1, round(of_recipe))}
        return Choice(stored, "the steps decide the length", is_announced=False)
    epochs = max(1, round(of_recipe * math.sqrt(max(1, growth))))
    reason = f"it suits {images:,} images in batches of {batch:,}"
    steps_per_epoch = max(1, images // batch)
    busy = min(math.ceil(demand.least_steps / steps_per_epoch), MAX_ADDED_EPOCHS)
    if busy > epochs:
        epochs = busy
        reason = f"these devices are fast enough for {busy * steps_per_epoch:,} steps"
    return Choice({"train.epochs": epochs}, reason)


def batch_for_few(images: int) -> int:
    """The largest batch that so many images fill, and that many numbers of processes can share."""
    return images // WIDELY_DIVISIBLE * WIDELY_DIVISIBLE or 1 << (images.bit_length() - 1)
