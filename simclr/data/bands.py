"""Which bands a model takes and how they are scaled, chosen once from a sample of the images."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from simclr.data.collection import Collection
from simclr.data.images.picture import Array, Bands, Meaning, Picture
from simclr.data.order import Stream, permute
from simclr.data.preprocessing import Preprocessing
from simclr.errors import SettingsError

T = TypeVar("T")

RGB = [1, 2, 3]
SAMPLED_IMAGES = 128
SAMPLED_VALUES = 2**14  # of each image
# With a smaller share of deep images, a collection is taken for pictures and not measurements.
DEEP_SHARE = 0.25
# A range leaves out what lies far beyond these percentiles, such as hot pixels and glints.
PERCENTILES = (0.1, 99.9)
MARGIN = 0.25


class Form(NamedTuple):
    """What an image's header says."""

    bands: int
    alpha_may_be_a_band: bool
    meaning: Meaning
    dtype: str

    @classmethod
    def of(cls, picture: Picture) -> "Form":
        return cls(picture.bands, picture.alpha_may_be_a_band, picture.meaning, picture.dtype.name)


@dataclass
class ImageStatistics:
    """Statistics of a sample, which depends on the data alone and not on a run's seed."""

    images: Collection

    @functools.cached_property
    def forms(self) -> list[Form]:
        return self._of_each(Form.of)

    @functools.cached_property
    def usual(self) -> Form:
        """The commonest form. Grey images among colour ones count as colour."""
        if not self.forms:  # Reading will say why.
            return Form(3, False, Meaning.COLOUR, "uint8")
        usual = Counter(self.forms).most_common(1)[0][0]
        if usual.bands == 1 and any(form.bands == 3 for form in self.forms):
            return usual._replace(bands=3)
        return usual

    @property
    def deep(self) -> list[str]:
        return [form.dtype for form in self.forms if form.dtype != "uint8"]

    @property
    def is_deep(self) -> bool:
        return len(self.deep) >= max(1, DEEP_SHARE * len(self.forms))

    @property
    def has_stacks(self) -> bool:
        """Whether the pages of a file are frames rather than bands."""
        if self.usual.meaning is Meaning.PAGES:  # Bands are equally many in every file.
            alike = sum(form.bands == self.usual.bands for form in self.forms)
            return alike < 0.9 * len(self.forms)
        return self.usual.meaning is Meaning.FRAMES

    def numbers(self, wanted: list[int] | str | None) -> list[int] | None:
        """The bands to read for this value of data.bands, or None for 8-bit RGB."""
        usual = self.usual
        most = usual.bands + usual.alpha_may_be_a_band
        if wanted == "all":
            return list(range(1, most + 1))
        if isinstance(wanted, list):
            if max(wanted) > most and not (most == 1 and len(wanted) == 3 and max(wanted) <= 3):
                raise SettingsError(
                    f"Band {max(wanted)} is needed, and most of these images have {most}. "
                    "Set data.bands to bands that they have, counting from 1."
                )
            return wanted
        needs_a_range = self.is_deep or self.images.config.value_range
        frames = self.images.manifest.frames
        # Any other numbers would have a later job take the pages of a stack for bands.
        if self.has_stacks or (frames is not None and frames.max() > 0 and usual.bands == 1):
            return [1, 1, 1] if needs_a_range else None
        if usual.bands in (1, 3) and usual.meaning is not Meaning.PAGES:
            return RGB if needs_a_range else None
        return list(range(1, usual.bands + 1))

    def bands_for(self, preprocessing: Preprocessing) -> Bands | None:
        """For a branch or a classifier: a run of its own, which stores what it measures here."""
        own = preprocessing.bands
        bands = preprocessing.reading(self.numbers(own.numbers if own else None), None).bands
        if bands is None or bands.value_range:
            return bands
        value_range = self.images.config.value_range or self.value_range(bands.numbers)
        return Bands(bands.numbers, value_range)

    def require_to_suit(self, preprocessing: Preprocessing, source: str) -> None:
        """Ask for what weights do not record. To measure it would tie features to the company."""
        bands = preprocessing.bands
        numbers = bands.numbers if bands else RGB if self.usual.bands >= 3 else [1]
        self.numbers(numbers)
        if preprocessing.takes_rgb:
            is_unclear = self.usual.meaning is Meaning.BANDS and self.usual.bands not in (1, 3)
        else:  # A stack's slices become red, green and blue only if the user asks for that.
            has_frames = any(form.meaning is Meaning.FRAMES for form in self.forms)
            is_stated = self.images.config.bands is not None
            is_unclear = numbers == RGB and (has_frames or self.has_stacks) and not is_stated
        if is_unclear:
            most = max(form.bands for form in self.forms)
            raise SettingsError(
                f"{source} takes red, green and blue, and these images have up to {most} "
                "bands or pages. Choose three, as in 'data.bands=[1,2,3]', or one for grey."
            )
        has_range = (bands and bands.value_range) or self.images.config.value_range
        if self.is_deep and not has_range and not all(self._of_each(has_plain_range)):
            low, high = self.value_range(numbers) or (0, 1)
            raise SettingsError(
                f"These images have more than 8 bits, and {source} does not record which values "
                f"are black and white. Add 'data.value_range=[{low:g},{high:g}]', which these "
                "images span, and use the same range in every command whose features you compare."
            )

    def value_range(self, numbers: Sequence[int]) -> list[float] | None:
        """One black and one white for all deep images, or None if there is none."""

        def raw(picture: Picture) -> Array | None:
            return _some(picture.values(numbers)) if picture.is_deep else None

        parts = [each for each in self._of_each(raw) if each is not None] if self.deep else []
        bands = [band for band in _finite_bands(parts) if len(band)]
        if not bands:
            return None
        ends = np.array([np.percentile(band, (0, *PERCENTILES, 100)) for band in bands])
        least, low = ends[:, :2].min(0)
        high, most = ends[:, 2:].max(0)
        for white in (1.0, 255.0):  # These are pictures that were saved as floats or long integers.
            if least >= 0 and white / 2 < high and most <= white:
                return [0.0, white]
        if high > low:
            margin = MARGIN * (high - low)
            least = max(least, low - margin)
            most = min(most, high + margin)
        return [float(least), float(most if most > least else least + 1)]

    def mean_and_std(self, bands: Bands) -> tuple[list[float], list[float]]:
        """Of each band, once it is scaled. Values that mark missing data are left out."""

        def scaled(picture: Picture) -> Array:
            is_missing = np.isnan(_some(picture.values(bands.numbers)))
            return np.where(is_missing, np.nan, _some(picture.scaled(bands)))

        found = _finite_bands(self._of_each(scaled)) or [np.empty(0)] * len(bands.numbers)
        mean = [float(f"{band.mean():.7g}") if len(band) else 0.0 for band in found]
        std = [float(f"{band.std():.4g}") if len(band) else 1.0 for band in found]
        return mean, [each if each > 1e-7 else 1.0 for each in std]

    def describe(self, bands: Bands | None, takes_rgb: bool = False) -> list[str]:
        """What was concluded, and which key overrides it. Plain RGB needs no word."""
        usual = self.usual
        lines = []
        pages = usual.meaning in (Meaning.PAGES, Meaning.FRAMES)
        if bands and not takes_rgb:
            what = "pages, taken as bands" if pages else "bands" if usual.bands > 1 else "band"
            is_grey = usual.bands == 1 and bands.numbers == RGB
            used = "grey, as RGB" if is_grey else listed(bands.numbers)
            lines.append(f"the images have {usual.bands} {what}; using {used}. data.bands chooses")
        elif pages:
            lines.append("using the first page of each file. data.bands=all takes pages as bands")
        if usual.alpha_may_be_a_band and not (bands and usual.bands + 1 in bands.numbers):
            lines.append(f"band {usual.bands + 1} is tagged as alpha. data.bands=all uses it")
        if self.deep and bands and bands.value_range:
            low, high = bands.value_range
            kinds = " and ".join(sorted(set(self.deep)))
            lines.append(
                f"{kinds} values from {low:g} to {high:g} span black to white in every image. "
                "data.value_range sets that"
            )
        elif self.deep and not self.images.config.value_range:
            lines.append(
                f"{len(self.deep)} of {len(self.forms)} sampled images have more than 8 bits, and "
                "the depth of each is guessed alone. data.value_range=[0,4095] fixes one for all"
            )
        return [f"{'' if number else 'bands':<11}{line}" for number, line in enumerate(lines)]

    def _of_each(self, use: Callable[[Picture], T]) -> list[T]:
        sample = self.images.sample(SAMPLED_IMAGES, seed=0)
        return sample.subset(sample.rows.argsort()).read_all(use)


def has_plain_range(picture: Picture) -> bool:
    """Whether the image alone tells its black and white: it has 8 bits, or floats from 0 to 1."""
    if picture.dtype.kind != "f":
        return not picture.is_deep or picture.dtype == bool
    values = picture.values(range(1, picture.bands + 1))
    return not ((values < 0) | (values > 1)).any()


def listed(numbers: Sequence[int]) -> str:
    if len(numbers) > 3 and list(numbers) == list(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))


def _some(values: Array) -> Array:
    """Some pixels of (H, W, bands), as (pixels, bands). The same size gives the same places."""
    pixels = values.reshape(-1, values.shape[2])
    count = min(len(pixels), max(256, SAMPLED_VALUES // values.shape[2]))
    return pixels[permute(np.arange(count), len(pixels), 0, Stream.EVALUATION)]


def _finite_bands(parts: list[Array]) -> list[Array]:
    if not parts:
        return []
    return [band[np.isfinite(band)] for band in np.concatenate(parts, dtype=np.float64).T]
