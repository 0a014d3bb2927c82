"""What a plan's rules take and give: facts that were measured, and choices with their reasons."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from simclr.config.schema import Config
from simclr.config.settings import Settings
from simclr.data.bands import ImageStatistics
from simclr.data.images.picture import Bands
from simclr.model.spec import ModelSpec

MEASURED_FOR_SIZE = 33
FULL_SIZE = 224


class Choice(NamedTuple):
    settings: Settings
    reason: str
    is_announced: bool = True  # Otherwise another of the start-up lines shows these values.


@dataclass(frozen=True)
class Facts:
    images: int
    device: str = "cpu"
    ranks: int = 1
    cores: int = 1  # These are the threads of all ranks together.
    stated: frozenset[str] = frozenset()  # No rule's choice replaces the values of these keys.
    start: ModelSpec | None = None  # This describes the weights of model.init.
    side: int = FULL_SIZE  # This is the images' typical shorter side.
    bands: Bands | None = None  # None is 8-bit RGB.
    band_means: tuple[float, ...] = ()
    band_deviations: tuple[float, ...] = ()


# A rule sees the settings with the choices of the rules before it.
Rule = Callable[[Any, Facts], list[Choice]]


def with_image_facts(facts: Facts, config: Config, sample: ImageStatistics) -> Facts:
    """Measure the size, the bands and their range for a new run."""
    some = sample.images.sample(MEASURED_FOR_SIZE, seed=0)
    if sides := some.read_all(lambda picture: min(picture.size)):
        facts = replace(facts, side=statistics.median_low(sides))
    of_start = facts.start.preprocessing.bands if facts.start else None
    numbers = sample.numbers(config.data.bands or (of_start.numbers if of_start else None))
    if numbers is None:
        return facts
    value_range = config.data.value_range or (of_start and of_start.value_range)
    bands = Bands(numbers, value_range or sample.value_range(numbers))
    means, deviations = map(tuple, sample.mean_and_std(bands))
    return replace(facts, bands=bands, band_means=means, band_deviations=deviations)
