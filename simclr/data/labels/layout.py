"""What the names of folders and files mean: splits, classes, batches and masks.

All guessing from names is here. Each conclusion comes with a note for the start-up line.
"""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from simclr.data.labels.names import UNLABELLED, canonical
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
MASK_WORD = re.compile(f"({'|'.join(MASK_WORDS)})({'|'.join(MASK_WORDS)}|maps?|ids?)*")
MAY_NAME_A_MASK = re.compile("mask|label|ann|trimap|seg|gt|truth")
PADDED_NUMBER = re.compile(r"\d{3,}")
BATCH = re.compile(
    r"(batch|part|shard|chunk|images?|imgs?|folder|dir|train|vol|disk|day|week|session|run|plate)"
    r"[ _-]?\d+|\d{3}[a-z_]{5}",  # The last is a camera's folder, such as 100CANON.
    re.IGNORECASE,
)
DATE = re.compile(r"(^|/)(19|20)\d\d([-_./]?[01]\d([-_./]?[0-3]\d)?)?/$")
HELD_OUT = ("val", "test")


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
    return any(map(MASK_WORD.fullmatch, words(name))) and not UNLABELLED.search(name)


def plain_splits(folders: Iterable[str]) -> dict[str, str]:
    """Folders called just train and val, or the like, are splits whatever lies beside them."""
    spelt = {name.lower(): name for name in folders}
    for held_out in ("val", "valid", "validation", "test"):
        if "train" in spelt and held_out in spelt:
            return {spelt["train"]: "train", spelt[held_out]: SPLIT_WORDS[held_out]}
    return {}


def held_out_by_path(names: Sequence[str]) -> list[str]:
    """For the paths in a list or a shard, the held-out split that their folders name, or ""."""
    folders = [name[: name.rfind("/") + 1] for name in names]
    below = _below_shared_folders(set(folders))
    places = _places({each: [] for each in below.values()}, "auto")
    held_out = {each: place.split for each, place in places.items() if place.split in HELD_OUT}
    return [held_out.get(below[folder], "") for folder in folders]


def _below_shared_folders(folders: Collection[str]) -> dict[str, str]:
    """Folders that all images lie in, such as /home/test, say nothing about any one of them."""
    levels = zip(*(each.split("/")[:-1] for each in folders), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return {folder: folder.split("/", shared)[-1] for folder in folders}


def arrange(tree: Tree, mode: str, is_flat: Callable[[str], bool]) -> Listing:
    """`mode` is data.folders. `is_flat` tells whether an image has as few values as a mask."""
    tree, masks = without_masks(tree, is_flat) if mode == "auto" else (tree, [])
    places = _places(tree, mode)
    classes, notes = ({}, []) if mode == "nothing" else _classes(places, mode)
    rows = [(folder + name, folder) for folder in places for name in tree[folder]]
    rows += [(path, "mask") for path in masks]
    places["mask"] = _Place("mask", [])
    rows.sort(key=lambda row: canonical(row[0]))
    listing = Listing([name for name, _ in rows], notes=notes)
    listing.splits = [places[folder].split for _, folder in rows]
    listing.labels = [classes.get(folder, "") for _, folder in rows] if classes else None
    # Whether the only folder of a split is a class shows when the other splits are known.
    unnamed = {each: way[-1] for each, (_, way) in places.items() if way and each not in classes}
    if unnamed and mode != "nothing":
        listing.possible_labels = [unnamed.get(folder, "") for _, folder in rows]
    return listing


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
    for folder, names in tree.items():
        masks |= {folder + name for name in _masks_among(names)}
        masks |= _masks_of_the_same_name([folder + name for name in names], is_flat)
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


def _masks_of_the_same_name(paths: list[str], is_flat: Callable[[str], bool]) -> set[str]:
    """Such as 17.png beside 17.jpg, where only the pixels tell a mask from a converted copy."""
    stems = Counter(path.rpartition(".")[0] for path in paths)
    twins = defaultdict(list)
    for path in sorted(paths) if len(stems) < len(paths) else []:
        stem, _, extension = path.rpartition(".")
        if stems[stem] > 1:
            twins[extension.lower()].append(path)
    flat = [own for own in twins.values() if all(map(is_flat, own[:: max(1, len(own) // 3)]))]
    return set(itertools.chain(*flat)) if len(flat) < len(twins) else set()


def _subject(path: str) -> tuple[str, ...]:
    """What the names of an image and of its mask have in common."""
    stem = path.rpartition("/")[2].rpartition(".")[0]
    parts = re.findall(r"\d+|[^\W\d_]+", stem.lower())
    return tuple(part for part in parts if not (MASK_WORD.fullmatch(part) or part in IMAGE_WORDS))


def _names_images(name: str) -> bool:
    found = set(words(name))
    is_plain = found <= IMAGE_WORDS | SPLIT_WORDS.keys() and found & IMAGE_WORDS
    return bool(is_plain or found & {"images", "imgs", "img"}) and not names_a_mask(name)


class _Place(NamedTuple):
    split: str  # It is "" where no folder names one, and "other" beside the splits.
    folders: list[str] | None  # The way to the images without the split, or None if unlabelled.


def _places(tree: Tree, mode: str) -> dict[str, _Place]:
    children = _children(tree)

    @functools.cache
    def splits_in(parent: str) -> dict[str, str]:
        names = children.get(parent, set())
        if mode != "auto":
            return plain_splits(names) if mode == "classes" and not parent else {}
        if plain := plain_splits(names):  # A third split may lie beside the plain two.
            return {name: split for name in names if (split := _split_alone(name))} | plain
        is_deep = any(f"{parent}{name}/" in children for name in names if name.lower() == "train")
        return _named_splits(names, is_deep)

    def place(way: list[str]) -> _Place:
        parents = itertools.accumulate((f"{name}/" for name in way), initial="")
        for depth, parent in enumerate(parents):
            if splits := splits_in(parent):
                split = splits.get(way[depth], "other") if way[depth:] else "other"
                return _Place(split, way[:depth] + way[depth + 1 :])
        for depth, name in enumerate(way if mode == "auto" else []):
            # Without a train beside it, dev may as well be a class.
            if name.lower() != "dev" and (split := _split_alone(name)):
                return _Place(split, way[:depth] + way[depth + 1 :])
        return _Place("", way)

    places = {}
    for folder, below in _below_shared_folders(tree).items():
        places[folder] = found = place(folder.split("/")[:-1])
        if UNLABELLED.search(below):
            places[folder] = _Place(found.split if found.split in HELD_OUT else "", None)
    return places


def _split_alone(name: str) -> str:
    """The held-out split of a folder that says nothing else, as test and val_images do."""
    is_plain = set(words(name)) <= IMAGE_WORDS | SPLIT_WORDS.keys()
    return split if is_plain and (split := split_named(name)) in HELD_OUT else ""


def _named_splits(names: Collection[str], train_has_folders: bool) -> dict[str, str]:
    """Splits are named alike, as seg_train and seg_test. bullet_train and test_tube are classes."""

    def rest(name: str) -> frozenset[str]:
        return frozenset(words(name)).difference(SPLIT_WORDS, IMAGE_WORDS)

    splits = {name: split for name in names if (split := split_named(name))}
    if "train" not in splits.values():
        splits |= {name: "train" for name in names if name not in splits and _names_images(name)}
    of_training = {rest(name) for name in splits if splits[name] == "train"}
    held_out = {rest(name) for name in splits if splits[name] != "train"}
    is_all = len(splits) == len(names) and frozenset() in of_training
    return splits if of_training & held_out or (held_out and (is_all or train_has_folders)) else {}


def _classes(places: dict[str, _Place], mode: str) -> tuple[dict[str, str], list[str]]:
    """Each folder's class, and a note on the training images'."""
    ways: dict[str, dict[str, list[str]]] = {split: {} for split in ("train", *HELD_OUT)}
    for folder, (split, way) in places.items():
        if way is not None and split != "other":
            ways[split or "train"][folder] = way
    by_split = {split: _varying_folder(own) for split, own in ways.items()}
    is_unclear = not by_split["train"] and len(set(map(tuple, ways["train"].values()))) > 1
    if is_unclear and mode == "classes":
        every = {folder: way for own in ways.values() for folder, way in own.items() if way}
        return _last_folders(every), ["its innermost folders are the classes"]
    names = {split: set(found.values()) for split, found in by_split.items()}
    note = ["its folders are the classes"] if names["train"] else []
    if is_unclear:
        note = ["if its innermost folders are classes, add data.folders=classes"]
    # Numbers that recur in two splits, as 00000 to 00042 for road signs, are classes.
    recur = names["train"] in (names["val"], names["test"])
    classes: dict[str, str] = {}
    for split, found in by_split.items():
        if not (mode == "auto" and found and _are_batches(found, recur)):
            classes |= found
        elif split == "train":
            example = min(names[split])
            note = [f"folders such as {example} are batches, not classes (data.folders overrides)"]
    return classes, note


def _varying_folder(ways: dict[str, list[str]]) -> dict[str, str]:
    """The one name that tells the folders apart, if they are equally deep and have just one."""
    if len(set(map(len, ways.values()))) != 1:
        return {}
    varying = [level for level in zip(*ways.values(), strict=True) if len(set(level)) > 1]
    return dict(zip(ways, varying[0], strict=True)) if len(varying) == 1 else {}


def _last_folders(ways: dict[str, list[str]]) -> dict[str, str]:
    """Where that name recurs, as in Apple/Red and Pepper/Red, the whole way is the class."""
    paths = {"/".join(way).casefold() for way in ways.values()}
    counts = Counter(path.rpartition("/")[2] for path in paths)
    return {
        folder: way[-1] if counts[way[-1].casefold()] == 1 else "/".join(way)
        for folder, way in ways.items()
    }


def _are_batches(classes: dict[str, str], recur: bool) -> bool:
    names = set(classes.values())
    if all(map(BATCH.fullmatch, names)):
        return True
    is_padded = all(map(PADDED_NUMBER.fullmatch, names)) and min(names).startswith("0")
    return not recur and (is_padded or all(map(DATE.search, classes)))
