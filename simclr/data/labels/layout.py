"""What the names of folders and files mean: splits, classes, batches and masks.

All guessing from names is here. Each conclusion comes with a note for the start-up line.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from simclr.data.labels.names import canonical
from simclr.data.sources.base import Listing, Tree

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpeg", "rgb", "photos", "sat", "data", "set"}
MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "ann", "trimaps"),
    *("seg", "segmentation", "segmentations", "gt", "groundtruth", "truth"),
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
JOINED = re.compile(r"(train|training|val|valid|validation|test|testing)(set|data|images|mini|dev)")
MAY_NAME_A_MASK = re.compile("mask|label|ann|trimap|seg|gt|truth")
PADDED_NUMBER = re.compile(r"\d{3,}")
BATCH = re.compile(
    r"(batch|part|shard|chunk|images?|imgs?|folder|dir|train|vol|disk|day|week|session|run|plate)"
    r"[ _-]?\d+|\d{3}[a-z_]{5}",  # The last is a camera's folder, such as 100CANON.
    re.IGNORECASE,
)
DATE = re.compile(r"(^|/)(19|20)\d\d([-_./]?[01]\d([-_./]?[0-3]\d)?)?/$")
OVERRIDE = "data.folders overrides"


def words(name: str) -> list[str]:
    found: list[str] = []
    for word in map(str.lower, WORD.findall(name)):
        joined = JOINED.fullmatch(word)
        found += joined.groups() if joined else [word]
    return found


def split_named(name: str) -> str:
    """The split that a name such as Training, val2017 or x-test-000.tar speaks of, or ""."""
    found = {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}
    return next((split for split in ("train", "val", "test") if split in found), "")


def split_of_path(path: str) -> str:
    """For a file of many images. Its own name counts before its folders'."""
    return next(filter(None, map(split_named, reversed(path.split("/")))), "")


def names_a_mask(name: str) -> bool:
    return not MASK_WORDS.isdisjoint(words(name))


def plain_splits(folders: Iterable[str]) -> dict[str, str]:
    """Folders called just train and val, or the like, are splits whatever lies beside them."""
    spelt = {name.lower(): name for name in folders}
    for held_out in ("val", "valid", "validation", "test"):
        if "train" in spelt and held_out in spelt:
            return {spelt["train"]: "train", spelt[held_out]: SPLIT_WORDS[held_out]}
    return {}


def held_out_note(names: Sequence[str]) -> list[str]:
    """No image is trained on in silence if its path says that it is for testing."""
    suspects = (name for name in names if "test" in (low := name.lower()) or "val" in low)
    found = [name for name in suspects if split_of_path(name) in ("val", "test")]
    if not found:
        return []
    return [f"{len(found):,} with test or val in their path count as train, such as {found[0]}"]


def arrange(tree: Tree, mode: str, is_flat: Callable[[str], bool]) -> Listing:
    """`mode` is data.folders. `is_flat` tells whether an image has as few values as a mask."""
    notes: list[str] = []
    if mode == "auto":
        tree, masks = without_masks(tree, is_flat)
        if masks:
            notes.append(f"passed over {len(masks):,} masks, such as {masks[0]} ({OVERRIDE})")
    places = _places(tree, mode)
    classes: dict[str, str] = {}
    if mode != "nothing":
        classes, note = _classes(places, mode)
        notes = note + notes
    rows = [(folder + name, folder) for folder in places for name in tree[folder]]
    rows.sort(key=lambda row: canonical(row[0]))
    return Listing(
        [name for name, _ in rows],
        [classes.get(folder, "") for _, folder in rows] if classes else None,
        [places[folder].split for _, folder in rows],
        notes,
    )


def _children(tree: Tree) -> dict[str, set[str]]:
    """For each folder, its folders that hold images at any depth."""
    children = defaultdict(set)
    for folder in tree:
        parent = ""
        for name in folder.split("/")[:-1]:
            children[parent].add(name)
            parent += f"{name}/"
    return children


def without_masks(tree: Tree, is_flat: Callable[[str], bool]) -> tuple[Tree, list[str]]:
    children = _children(tree)

    def images_in(folder: str) -> list[str]:
        own = [folder + name for name in tree.get(folder, [])]
        deeper = (images_in(f"{folder}{name}/") for name in children.get(folder, ()))
        return [*own, *itertools.chain(*deeper)]

    def holds_masks(parent: str, name: str) -> bool:
        """A class may be called mask too. It lies beside no_mask or hat, and holds photos."""
        others = [each for each in children[parent] if not names_a_mask(each)]
        if any(map(_names_images, others)):
            return True
        if any("mask" in each.lower() for each in others):
            return False
        own = sorted(images_in(f"{parent}{name}/"))
        beside = [path for each in others for path in images_in(f"{parent}{each}/")]
        subjects = set(map(_subject, beside + tree.get(parent, [])))
        paired = sum(_subject(path) in subjects for path in own)
        return 2 * paired > len(own) and all(map(is_flat, own[:: max(1, len(own) // 3)]))

    masks = {
        path
        for parent, names in children.items()
        for name in names
        if names_a_mask(name) and holds_masks(parent, name)
        for path in images_in(f"{parent}{name}/")
    }
    masks |= {folder + name for folder in tree for name in _masks_among(tree[folder])}
    if not masks:
        return tree, []
    kept = {
        folder: [each for each in tree[folder] if folder + each not in masks] for folder in tree
    }
    return {folder: names for folder, names in kept.items() if names}, sorted(masks)


def _masks_among(names: list[str]) -> set[str]:
    """Such as 17_mask.png beside 17.jpg."""
    if not MAY_NAME_A_MASK.search("\n".join(names).lower()):
        return set()
    suspects = {name for name in names if names_a_mask(name)}
    subjects = {_subject(name) for name in names if name not in suspects}
    # An image may have several, as 17_mask.png and 17_mask_1.png.
    return {
        name
        for name in suspects
        if _subject(name) in subjects or _subject(re.sub(r"[_-]\d+\.", ".", name)) in subjects
    }


def _subject(path: str) -> tuple[str, ...]:
    """What the names of an image and of its mask have in common."""
    stem = path.rpartition("/")[2].rpartition(".")[0]
    parts = re.findall(r"\d+|[^\W\d_]+", stem.lower())
    return tuple(part for part in parts if part not in MASK_WORDS and part not in IMAGE_WORDS)


def _names_images(name: str) -> bool:
    found = set(words(name))
    is_plain = found <= IMAGE_WORDS | SPLIT_WORDS.keys() and found & IMAGE_WORDS
    return bool(is_plain or found & {"images", "imgs", "img"}) and not names_a_mask(name)


class _Place(NamedTuple):
    split: str
    folders: list[str]  # The way to the images, without the split's own folder.


def _places(tree: Tree, mode: str) -> dict[str, _Place]:
    """Where each folder belongs. One that lies beside the splits is in none."""
    children = _children(tree)

    @functools.cache
    def splits_in(parent: str) -> dict[str, str]:
        names = children.get(parent, set())
        if mode == "auto":
            return plain_splits(names) or _named_splits(names)
        return plain_splits(names) if mode == "classes" and not parent else {}

    places = {}
    for folder in tree:
        way = folder.split("/")[:-1]
        parents = list(itertools.accumulate((f"{name}/" for name in way), initial=""))
        depth = next((n for n, parent in enumerate(parents) if splits_in(parent)), None)
        if depth is None:
            places[folder] = _Place("train", way)
        elif depth < len(way) and (split := splits_in(parents[depth]).get(way[depth])):
            places[folder] = _Place(split, way[:depth] + way[depth + 1 :])
        else:
            places[folder] = _Place("", way)
    return places


def _named_splits(names: Collection[str]) -> dict[str, str]:
    """Splits are named alike, as seg_train and seg_test. bullet_train and test_tube are classes."""

    def rest(name: str) -> frozenset[str]:
        return frozenset(words(name)).difference(SPLIT_WORDS, IMAGE_WORDS)

    splits = {name: split for name in names if (split := split_named(name))}
    if "train" not in splits.values():
        splits |= {name: "train" for name in names if name not in splits and _names_images(name)}
    of_training = {rest(name) for name in splits if splits[name] == "train"}
    held_out = {rest(name) for name in splits if splits[name] != "train"}
    is_all = len(splits) == len(names) and frozenset() in of_training
    return splits if of_training & held_out or (held_out and is_all) else {}


def _classes(places: dict[str, _Place], mode: str) -> tuple[dict[str, str], list[str]]:
    """Each folder's class, and a note on the training images'."""
    by_split = {
        split: _varying_folder(
            {each: places[each] for each in places if places[each].split == split}
        )
        for split in ("train", "val", "test")
    }
    names = {split: set(found.values()) for split, found in by_split.items()}
    note = ["its folders are the classes"]
    if not names["train"]:
        ways = {tuple(place.folders) for place in places.values() if place.split == "train"}
        note = ["labels need every image directly in its class's folder"] if len(ways) > 1 else []
    # Numbers that recur in two splits, as 00000 to 00042 for road signs, are classes.
    recur = names["train"] in (names["val"], names["test"])
    classes: dict[str, str] = {}
    for split, found in by_split.items():
        if not (mode == "auto" and found and _are_batches(found, recur)):
            classes |= found
        elif split == "train":
            note = [f"folders such as {min(names[split])} are batches, not classes ({OVERRIDE})"]
    return classes, note


def _varying_folder(places: dict[str, _Place]) -> dict[str, str]:
    """The one name that tells the folders apart, if they are equally deep and have just one."""
    if len({len(place.folders) for place in places.values()}) != 1:
        return {}
    levels = zip(*(place.folders for place in places.values()), strict=True)
    varying = [level for level in levels if len(set(level)) > 1]
    return dict(zip(places, varying[0], strict=True)) if len(varying) == 1 else {}


def _are_batches(classes: dict[str, str], recur: bool) -> bool:
    names = set(classes.values())
    if all(map(BATCH.fullmatch, names)):
        return True
    is_padded = all(map(PADDED_NUMBER.fullmatch, names)) and min(names).startswith("0")
    return not recur and (is_padded or all(map(DATE.search, classes)))
