"""Cut eurosat.zip from a folder that has EuroSAT's classes under train/ and val/."""

import io
import sys
import zipfile
from pathlib import Path

from PIL import Image

PER_CLASS = {"train": 300, "val": 80}
SIDE = 32


def reduced(path: Path) -> bytes:
    content = io.BytesIO()
    tile = Image.open(path).resize((SIDE, SIDE), Image.Resampling.LANCZOS)
    tile.save(content, "JPEG", quality=95, subsampling=0, optimize=True)
    return content.getvalue()


if __name__ == "__main__":
    source = Path(sys.argv[1])
    with zipfile.ZipFile(Path(__file__).with_name("eurosat.zip"), "w") as archive:
        for split, count in PER_CLASS.items():
            for folder in sorted((source / split).iterdir()):
                for path in sorted(folder.iterdir())[:count]:
                    entry = zipfile.ZipInfo(path.relative_to(source).as_posix())
                    archive.writestr(entry, reduced(path))
