"""`simclr embed`: the features of every image, written without ever holding them all."""

import os
import shutil
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from simclr.commands._shared import Setup, command
from simclr.config.schema import DataConfig, EmbedConfig
from simclr.errors import RunError, SettingsError
from simclr.files import write_atomically
from simclr.reporting.skipped import SkippedFile


@command
def embed(setup: Setup) -> None:
    config = setup.settings(EmbedConfig)
    out = Path(config.out or "embeddings.npz")
    if out.suffix != ".npz":
        raise SettingsError(f"out={out} must name an .npz file.")
    sources = setup.open_images(config.data, every_split=True)
    weights = setup.weights
    extractor = setup.extractor(weights.backbone(), weights.spec, config.train, config.data)
    spool = None
    if setup.backend.rank == 0:
        out.parent.mkdir(parents=True, exist_ok=True)
        spool = _Spool(out.parent, setup.stack)
    for split, source in sources.items():
        prefix = _path_to_val_root(config.data) if split == "val" else ""
        for rows, positions in extractor.stream(source):
            if spool:
                names = map(source.name, positions.tolist())
                spool.add(rows, [os.path.join(prefix, name) for name in names])

    def finish() -> None:
        assert spool is not None
        skipped = out.with_suffix(".skipped.tsv")
        skipped.unlink(missing_ok=True)
        if SkippedFile(skipped).add(extractor.failures.items()):
            setup.log.warning(
                f"Left out {len(extractor.failures):,} unreadable images: see {skipped}."
            )
        if not spool.count:
            raise RunError(f"No image is readable. {skipped} says why.")
        with setup.backend.host.watchdog.allowing(3600):
            spool.write(out)
        setup.log.info(f"Wrote {spool.count:,} embeddings of {spool.width} numbers to {out}")

    setup.backend.host.from_first_rank(finish)


def _path_to_val_root(data: DataConfig) -> str:
    if data.val_root is None:
        return ""
    val, root = _folder_of(data.val_root), _folder_of(data.root or ".")
    return "" if os.path.samefile(val, root) else os.path.relpath(val, root)


def _folder_of(place: str) -> str:
    return place if os.path.isdir(place) else os.path.dirname(place) or "."


class _Spool:
    """Collects rows in temporary files, since an array's header needs the final shape."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._rows = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._names = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self.count = self.width = self._longest_name = self._chunks = 0

    def add(self, rows: Tensor, names: list[str]) -> None:
        self._rows.write(rows.float().numpy().astype("<f4").tobytes())
        np.save(self._names, np.array(names, str), allow_pickle=False)
        self.count += len(rows)
        self.width = rows.shape[1]
        self._chunks += 1
        self._longest_name = max([self._longest_name, *map(len, names)])

    def write(self, path: Path) -> None:
        text = f"<U{self._longest_name}"
        self._rows.seek(0)
        self._names.seek(0)
        with write_atomically(path, f".{path.name}") as file, zipfile.ZipFile(file, "w") as archive:
            with _array(archive, "embeddings", "<f4", (self.count, self.width)) as member:
                shutil.copyfileobj(self._rows, member)
            with _array(archive, "paths", text, (self.count,)) as member:
                for _ in range(self._chunks):
                    member.write(np.load(self._names).astype(text).tobytes())


def _array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(
        member, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return member
