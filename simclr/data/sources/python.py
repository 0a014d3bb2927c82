"""A data set from a Python program: as `data=`, or as `data.root=python:module:factory`."""

import io
import json
import os
import pkgutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import StackDataset

from simclr.config.compose import PYTHON, names_a_factory
from simclr.config.schema import DataConfig
from simclr.data.images.decode import Stored, checksum_of_image
from simclr.data.images.objects import as_stored, is_one_image
from simclr.data.images.picture import UnreadableImage
from simclr.data.labels.names import label_of
from simclr.data.sources.base import Listing, Source, numbered_listing
from simclr.distributed.launch.watchdog import heartbeat
from simclr.errors import SettingsError
from simclr.files import checksum

IMAGE_KEYS = ("image", "img", "pixel_values", "x")
LABEL_KEYS = ("label", "labels", "class", "target", "y")
NAMING_IMAGES = 64  # So many images of each split give `data=` its name.
COPY_VARIABLE = "SIMCLR_COPY_OF_DATA"  # It tells a launcher's processes where their images are.

_registered: dict[str, dict[str, "Items"]] = {}  # It holds the data of running calls, by root.


class Items:
    """One split. Each of its items is an image, (image, label), or a mapping that holds those."""

    def __init__(self, items: Any) -> None:
        is_indexed = hasattr(items, "__len__") and hasattr(items, "__getitem__")
        if not is_indexed or isinstance(items, str):
            raise SettingsError(
                f"The data is a {type(items).__name__}, and must have a length and items by "
                "number. A stream cannot be resumed exactly. For a path, type data.root=PATH."
            )
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def stored(self, index: int) -> Stored:
        return as_stored(_image_and_label(self._items[index])[0])

    def labels(self) -> list[str] | None:
        """Items are read only if the data set does not list its labels, as most do."""
        items = self._items
        if not len(items) or _image_and_label(items[0])[1] is None:
            return None
        names = getattr(items, "classes", None)
        keys = [key for key in LABEL_KEYS if key in getattr(items, "column_names", ())]
        if keys:  # Hugging Face's
            values = list(items[keys[0]])
            names = getattr(items.features[keys[0]], "names", None)
        elif len(getattr(items, "targets", ())) == len(items):  # torchvision's
            values = list(items.targets)
        else:
            values = [None] * len(items)
            for index in range(len(items)):
                heartbeat()
                with suppress(OSError):
                    values[index] = _image_and_label(items[index])[1]
        return [_class_of(value, names) for value in values]


class _Copy(Items):
    """A split as `_write_copy` has left it for other processes."""

    def __init__(self, blob: Path, listed: dict[str, Any]) -> None:
        super().__init__(listed["places"])
        self._blob = blob
        self._labels: list[str] | None = listed["labels"]

    def stored(self, index: int) -> Stored:
        kind, offset, size = self._items[index]
        with open(self._blob, "rb", buffering=0) as file:
            content = os.pread(file.fileno(), size, offset)
        if kind == "error":
            raise UnreadableImage(content.decode())
        if kind == "array":
            return np.asarray(np.load(io.BytesIO(content), allow_pickle=False))
        return os.fsdecode(content) if kind == "path" else content

    def labels(self) -> list[str] | None:
        return self._labels


class PythonSource(Source):
    kind = "python"

    def __init__(self, root: Path, containers: list[str], details: dict[str, Any]) -> None:
        super().__init__(root, containers, details)
        self._parts = _parts_of(str(root))

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return str(root).startswith(PYTHON)

    @classmethod
    def scan(cls, root: Path, config: DataConfig) -> Listing:
        labels = {}
        for part, items in _parts_of(str(root)).items():
            _check_is_steady(items)
            labels[part] = items.labels() or [""] * len(items)
        return numbered_listing(cls.kind, {part: part for part in labels}, labels)

    def read(self, name: str, locator: list[int]) -> Stored:
        return self._parts[self.containers[locator[0]]].stored(locator[1])


@contextmanager
def registered(data: Any, for_other_processes: bool) -> Iterator[str]:
    """Yield a `data.root` for this data. It follows the content, so the same call finds its run."""
    parts = _split(data)
    described = []
    for part, items in parts.items():
        _check_is_steady(items)
        described.append(f"{part} {len(items)}")
        for index in range(0, len(items), max(1, len(items) // NAMING_IMAGES)):
            with suppress(OSError, UnreadableImage):
                described.append(str(checksum_of_image(items.stored(index))))
    root = f"{PYTHON}data-{checksum(map(str.encode, described)):08x}"
    with ExitStack() as stack:
        _registered[root] = parts
        stack.callback(_registered.pop, root, None)
        if for_other_processes:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="simclr-"))
            _write_copy(parts, Path(folder))
            os.environ[COPY_VARIABLE] = folder
            stack.callback(os.environ.pop, COPY_VARIABLE)
        yield root


def _write_copy(parts: dict[str, Items], folder: Path) -> None:
    """A new process could get the objects themselves only as a pickle, which may run any code."""
    listed = {}
    with open(folder / "images", "wb") as blob:
        for part, items in parts.items():
            places = []
            for index in range(len(items)):
                offset = blob.tell()
                try:
                    stored = items.stored(index)
                except OSError as error:
                    kind = "error"
                    stored = str(error).encode(errors="replace")
                else:
                    kind = "path" if isinstance(stored, str) else "bytes"
                if isinstance(stored, np.ndarray):
                    kind = "array"
                    np.save(blob, stored, allow_pickle=False)
                else:
                    blob.write(os.fsencode(stored))
                places.append((kind, offset, blob.tell() - offset))
            listed[part] = {"places": places, "labels": items.labels()}
    (folder / "list.json").write_text(json.dumps(listed))


def _parts_of(root: str) -> dict[str, Items]:
    if names_a_factory(root):
        return _split(_factory(root)())
    if root in _registered:
        return _registered[root]
    if folder := os.environ.get(COPY_VARIABLE):
        listed = json.loads(Path(folder, "list.json").read_bytes())
        return {part: _Copy(Path(folder, "images"), listed[part]) for part in listed}
    raise SettingsError(
        f"{root} stands for images that a Python program passed as data=. Pass them again, or "
        "type another data.root. A function of yours is named as python:module:function."
    )


def _factory(root: str) -> Any:
    if os.getcwd() not in sys.path:  # An installed command does not look there by itself.
        sys.path.append(os.getcwd())
    try:
        factory = pkgutil.resolve_name(root.removeprefix(PYTHON))
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(
            f"Cannot find {root}: {error}. For load() in the working folder's mine.py, type "
            "python:mine:load."
        ) from None
    if not callable(factory):
        raise SettingsError(f"{root} is not a function. Name one that returns the data set.")
    return factory


def _split(data: Any) -> dict[str, Items]:
    if not isinstance(data, Mapping):
        return {"": _items(data)}
    if not data or not all(isinstance(name, str) for name in data):
        raise SettingsError('The keys of the data must be split names: "train", and perhaps "val".')
    return {name: _items(each) for name, each in data.items()}


def _items(data: Any) -> Items:
    is_pair = isinstance(data, tuple) and len(data) == 2 and not is_one_image(data[1])
    if not is_pair:
        return Items(data)
    images, labels = data
    if len(images) != len(labels):
        raise SettingsError(
            f"There are {len(images):,} images and {len(labels):,} labels. Give one for each."
        )
    targets = ["" if label is None else label for label in labels]
    pairs: Any = StackDataset(images, targets)  # type: ignore[arg-type]
    pairs.targets = targets
    return Items(pairs)


def _check_is_steady(items: Items) -> None:
    for index in range(min(len(items), 8)):
        with suppress(OSError, UnreadableImage):
            first = items.stored(index)
            again = items.stored(index)
            if np.asarray(first).tobytes() != np.asarray(again).tobytes():
                raise SettingsError(
                    f"Item {index} of the data differs each time that it is read. Remove its "
                    "random transforms: training does its own augmentation."
                )


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and not is_one_image(item):
        images = [key for key in item if is_one_image(item[key]) and not isinstance(item[key], str)]
        keys = [key for key in (*IMAGE_KEYS, *images, "path") if key in item]
        if not keys:
            raise SettingsError(
                f'An item has no image under {", ".join(map(str, item))}. Use the key "image".'
            )
        return item[keys[0]], next((item[key] for key in LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _class_of(value: Any, names: list[str] | None) -> str:
    """A label that is no single value, such as a mask or boxes, is none."""
    if isinstance(value, str):
        return label_of(value)
    if hasattr(value, "item") and np.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, int | float) or (isinstance(value, int) and value < 0):
        return ""  # Test sets mark a hidden label with -1.
    if names and isinstance(value, int) and value < len(names):
        return str(names[value])
    return label_of(str(value))
