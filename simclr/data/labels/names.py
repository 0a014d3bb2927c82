"""What a single name says: whether it is an image's or clutter, its place in order, its label."""

import re
import unicodedata

DICOM = (".dcm", ".dicom")
NIFTI = (".nii", ".nii.gz")
ALWAYS_IN_PARTS = (".svs", *NIFTI)
MAY_HAVE_PARTS = (".tif", ".tiff", ".btf", ".tf8", *DICOM, *ALWAYS_IN_PARTS)
IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".heic", ".heif"),
    *MAY_HAVE_PARTS,
)
CLUTTER = {
    *("__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"),
    *("system volume information", "thumbs.db", "ehthumbs.db", "desktop.ini"),
}

SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE][+-]\d\d?")  # numpy.savetxt writes every number so.
NO_LABEL = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
UNLABELLED = re.compile(r"(?<![a-z])(un|non?|not|without)[ _-]?(label|annotat)", re.IGNORECASE)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS)


def is_clutter(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name.lower() in CLUTTER


def canonical(path: str) -> tuple[str, str]:
    """A sort key that is the same on every machine, though macOS stores accents apart."""
    return unicodedata.normalize("NFC", path), path


def label_of(value: str) -> str:
    """A table's or an array's value as a label, or "" for none. 1.0 is the class 1."""
    if value in NO_LABEL or UNLABELLED.match(value):
        return ""
    if value.startswith("'") and value[1:] in NO_LABEL:  # This is a class that is called NA.
        return value[1:]
    if SCIENTIFIC.fullmatch(value):
        value = str(float(value))
    value = re.sub(r"^'(?=[-=+@])", "", value)  # The apostrophe keeps a spreadsheet from a formula.
    return re.sub(r"^(-?\d+)(\.0+|,0)$", r"\1", value)


def without_spelling(name: str) -> str:
    """What two spellings of a name share, such as Sea_Lake and sea lake, or 01 and 1."""
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    if re.fullmatch(r"[0-9]+", name):
        return name.lstrip("0") or "0"
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", name)
