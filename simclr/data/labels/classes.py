"""From each image's label as text to numbered classes, which may stand for tags or numbers.

An image's tags are one text, such as `road|water`. Each such combination gets a number, as a class
does, and so does each value of a numeric label.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from simclr.data.images.picture import Array
from simclr.data.labels.names import label_of, without_spelling
from simclr.errors import UnclearLabels, shortened

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d\d?)?")
AMOUNT = re.compile(r"[-+]?\d[\d.,'\s]*")  # Its thousands may be set apart.
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # This comma may as well be a decimal one.
MAX_GRADES = 20  # So few values, such as 0.5, 1 and 1.5, are classes if they repeat.


def tags_of(label: str) -> list[str]:
    return [tag for tag in map(str.strip, label.split("|")) if tag]


def as_tags(tags: Sequence[str]) -> str:
    """A bar alone says that the image has been looked at, and has no tag."""
    return "|".join(sorted(set(tags))) or "|"


def labels_of_indicators(names: Sequence[str], is_set: Array, are_tags: bool = False) -> list[str]:
    """For a column of ones and zeros for each name, as classes if no row has several ones."""
    tags = [[label_of(names[column]) for column in np.flatnonzero(row).tolist()] for row in is_set]
    if are_tags or is_set.sum(1).max() > 1:
        return [as_tags(list(filter(None, own))) if own != [""] else "" for own in tags]
    return ["".join(own) for own in tags]


def _guessed_type(counts: Counter[str]) -> str:
    """Whether labels that occur so often are "classes", "tags" or "numbers"."""
    if any("|" in label for label in counts):
        return "tags"
    amounts = [label for label in counts if AMOUNT.fullmatch(label) or NUMBER.fullmatch(label)]
    are_many = len(counts) > MAX_GRADES or 2 * len(counts) > counts.total()
    has_fractions = any(re.search("[.,]", label) for label in amounts)
    return "numbers" if has_fractions and are_many and 2 * len(amounts) > len(counts) else "classes"


def _refuse_unclear_numbers(counts: Counter[str]) -> None:
    unclear = [label for label in counts if not NUMBER.fullmatch(label)]
    with_commas = [label for label in counts if "," in label]
    if all(map(THOUSANDS.fullmatch, with_commas)):
        unclear += with_commas
    if unclear:
        raise UnclearLabels(
            f"The labels are numbers, but one is {shortened(unclear[0])}. Write each like "
            "1234.5 or leave it empty, or add data.label_type=classes."
        )


def numbered_labels(texts: list[str], splits: Array, stated: str) -> tuple[str, list[str], Array]:
    """The labels' type, the distinct labels, and each image's position among those, or -1."""
    counts = Counter(texts)
    del counts[""]
    label_type = _guessed_type(counts) if stated == "auto" else stated
    if stated == "auto" and _marks_no_label(counts, texts, splits):
        del counts["-1"]
    if label_type == "classes":
        spelt = spellings(counts, _has_letters_of_both_cases(counts, texts, splits))
    elif label_type == "tags":
        tags = spellings(Counter(tag for label in counts for tag in tags_of(label)))
        spelt = {label: as_tags([tags[tag] for tag in tags_of(label)]) for label in counts}
    else:
        _refuse_unclear_numbers(counts)
        spelt = {label: label.replace(",", ".") for label in counts}
    return label_type, *numbered(texts, spelt)


def numbered(texts: list[str], spelt: dict[str, str]) -> tuple[list[str], Array]:
    """The distinct spellings in order, and each text's position among them, or -1."""
    distinct = sorted(set(spelt.values()))
    position = {text: number for number, text in enumerate(distinct)}
    numbers = defaultdict(lambda: -1, {text: position[spelt[text]] for text in spelt})
    return distinct, np.fromiter(map(numbers.__getitem__, texts), np.int32)


def spellings(counts: Counter[str], letters_keep_case: bool = False) -> dict[str, str]:
    """For each name, the commonest of its spellings."""
    commonest: dict[str, str] = {}
    spelt = {}
    for name, _ in counts.most_common():
        key = name if letters_keep_case and len(name) <= 2 else without_spelling(name)
        spelt[name] = commonest.setdefault(key, unicodedata.normalize("NFC", name).strip())
    return spelt


def _has_letters_of_both_cases(counts: Counter[str], texts: list[str], splits: Array) -> bool:
    """Cat is cat, but where one split has both A and a, or Aa and aa, those are symbols."""
    short = [name for name in counts if len(name) <= 2]
    if len(set(map(str.lower, short))) == len(short):
        return False
    letters = {pair for pair in zip(texts, splits.tolist(), strict=True) if pair[0] in short}
    return len({(text.lower(), split) for text, split in letters}) < len(letters)


def _marks_no_label(counts: Counter[str], texts: list[str], splits: Array) -> bool:
    """Many programs write -1 for an image without a label. Others have the classes -1 and 1."""
    others = set(map(without_spelling, counts)) - {"-1"}
    if "-1" not in counts or others == {"1"} or any(re.match(r"-\d", each) for each in others):
        return False
    is_marked = np.array(texts) == "-1"
    if others == {"0", "1"} and set(splits[is_marked]) & set(splits[~is_marked]):
        raise UnclearLabels(
            "The labels are -1, 0 and 1. If -1 is a class, add data.label_type=classes. If it "
            "means no label, leave those labels empty, or add data.label_type=numbers for amounts."
        )
    return True
