"""DICOM, as pydicom parses it: values in the modality's own units, such as Hounsfield's."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import numpy as np

from simclr.config.schema import DataConfig
from simclr.data.images.picture import (
    FIRST_FRAME,
    Array,
    ArrayPicture,
    Meaning,
    Picture,
    UnreadableImage,
    check_size,
    decoding,
)


def open_dicom(file: IO[bytes], config: DataConfig) -> Picture:
    try:
        import pydicom
        from pydicom import pixels, uid
    except ImportError:
        raise UnreadableImage('DICOM needs the extra: pip install ".[dicom]"') from None

    header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    if "Rows" not in header:
        raise UnreadableImage("the DICOM file holds no image")
    check_size(header.Columns, header.Rows, config)
    file.seek(0)
    source: Any = file
    syntax = header.file_meta.get("TransferSyntaxUID")
    # pydicom reads a single frame only from an ordinary file, and needs the others as a whole.
    if header.preamble is None or syntax in (None, uid.DeflatedExplicitVRLittleEndian):
        source = pydicom.dcmread(file, force=True)
        source.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
    stored = pixels.pixel_array(source, index=0)
    applied = [FIRST_FRAME] if int(header.get("NumberOfFrames") or 1) > 1 else []
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, header)
        samples = (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)
        applied.append("converted to RGB")
    else:
        samples = _in_units(stored, header)
        if samples is not stored:
            applied.append("rescaled as DICOM says")
    no_data = None
    if (padding := header.get("PixelPaddingValue")) is not None:
        limit = header.get("PixelPaddingRangeLimit", padding)
        ends = np.array([padding, limit]).astype(stored.dtype)
        no_data = float(_in_units(ends, header)[0])
        samples[(stored >= ends.min()) & (stored <= ends.max())] = no_data
    return ArrayPicture.of(
        samples,
        config,
        format="DICOM",
        meaning=Meaning.COLOUR,
        no_data=no_data,
        white_is_zero=header.PhotometricInterpretation == "MONOCHROME1",
        applied=applied,
    )


def patient_of(read: Callable[[], Any]) -> str:
    """The patient's id, or "" if the file has none or cannot be read."""
    with suppress(UnreadableImage), decoding():
        import pydicom

        stored = read()
        file = io.BytesIO(stored) if isinstance(stored, bytes) else stored
        header = pydicom.dcmread(file, specific_tags=["PatientID"], force=True)
        return str(header.get("PatientID") or "")
    return ""


def _in_units(stored: Array, header: Any) -> Array:
    from pydicom.pixels import apply_modality_lut

    # A file of many frames keeps its rescale with the frames.
    for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in header.get(name, [])[:1]:
            header = next(iter(group.get("PixelValueTransformationSequence", [])), header)
    slope = header.get("RescaleSlope") or 1
    intercept = header.get("RescaleIntercept") or 0
    if (slope, intercept) == (1, 0) and not header.get("ModalityLUTSequence"):
        return stored
    return apply_modality_lut(stored, header)
