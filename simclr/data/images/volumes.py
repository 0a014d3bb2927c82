"""DICOM and NIfTI, as pydicom and nibabel parse them: in their own units, such as Hounsfield's."""

import gzip
import io
import math
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import numpy as np

from simclr.config.schema import DataConfig
from simclr.data.images.picture import (
    Array,
    ArrayPicture,
    Layout,
    Meaning,
    Picture,
    UnreadableImage,
    check_size,
    decoding,
)

GZIP_MAGIC = b"\x1f\x8b"
NIFTI_1, NIFTI_2 = 348, 540  # A file starts with the size of its header.


def is_nifti(head: bytes) -> bool:
    sizes = {int.from_bytes(head[:4], "little"), int.from_bytes(head[:4], "big")}
    return head.startswith(GZIP_MAGIC) or bool(sizes & {NIFTI_1, NIFTI_2})


def open_nifti(file: IO[bytes], config: DataConfig, frame: int) -> Picture:
    """The first axis runs across, and the second down. Frames run through slices, and then time."""
    try:
        import nibabel
    except ImportError:
        raise UnreadableImage('NIfTI needs the extra: pip install ".[nifti]"') from None

    is_packed = file.read(2) == GZIP_MAGIC
    file.seek(0)
    stream: Any = gzip.GzipFile(fileobj=file) if is_packed else file
    is_second = nibabel.Nifti2Header.may_contain_header(stream.read(NIFTI_2))
    stream.seek(0)
    volume: Any = (nibabel.Nifti2Image if is_second else nibabel.Nifti1Image).from_stream(stream)
    width, height, *others = volume.shape
    place = np.unravel_index(frame, others[:2] or [1], order="F")[: len(others)]
    is_scaled = (volume.dataobj.slope, volume.dataobj.inter) != (1, 0)
    dtype = np.dtype(np.float32) if is_scaled else volume.get_data_dtype().newbyteorder("=")
    shape = height, width, math.prod(others[2:])

    def read() -> Array:
        return np.asarray(volume.dataobj[:, :, *place], dtype).swapaxes(0, 1)

    meaning = Meaning.COLOUR if shape[2] == 1 else Meaning.BANDS
    return ArrayPicture(read, shape, dtype, config, "NIfTI", meaning, frames=math.prod(others[:2]))


def _header_of_dicom(file: IO[bytes]) -> Any:
    try:
        import pydicom
    except ImportError:
        raise UnreadableImage('DICOM needs the extra: pip install ".[dicom]"') from None

    header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    if "Rows" not in header:
        raise UnreadableImage("the DICOM file holds no image")
    return header


def layout_of_dicom(file: IO[bytes]) -> Layout:
    header = _header_of_dicom(file)
    return Layout((header.Columns, header.Rows), int(header.get("NumberOfFrames") or 1))


def open_dicom(file: IO[bytes], config: DataConfig, frame: int) -> Picture:
    header = _header_of_dicom(file)
    import pydicom
    from pydicom import pixels, uid

    check_size(header.Columns, header.Rows, config)
    file.seek(0)
    source: Any = file
    syntax = header.file_meta.get("TransferSyntaxUID")
    # pydicom reads a single frame only from an ordinary file, and needs the others as a whole.
    if header.preamble is None or syntax in (None, uid.DeflatedExplicitVRLittleEndian):
        source = pydicom.dcmread(file, force=True)
        source.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
    stored = pixels.pixel_array(source, index=frame)
    applied = []
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, header)
        samples = (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)
        applied.append("converted to RGB")
    else:
        samples = _in_units(stored, header, frame)
        if samples is not stored:
            applied.append("rescaled as DICOM says")
    no_data = None
    if (padding := header.get("PixelPaddingValue")) is not None:
        limit = header.get("PixelPaddingRangeLimit", padding)
        ends = np.array([padding, limit]).astype(stored.dtype)
        no_data = float(_in_units(ends, header, frame)[0])
        samples[(stored >= ends.min()) & (stored <= ends.max())] = no_data
    return ArrayPicture.of(
        samples,
        config,
        format="DICOM",
        meaning=Meaning.COLOUR,
        no_data=no_data,
        white_is_zero=header.PhotometricInterpretation == "MONOCHROME1",
        frames=int(header.get("NumberOfFrames") or 1),
        applied=applied,
    )


def patient_of(read: Callable[[], Any]) -> str:
    """The patient's id, or else that of the series, or "" if the file cannot be read."""
    with suppress(UnreadableImage), decoding():
        import pydicom

        stored = read()
        file = io.BytesIO(stored) if isinstance(stored, bytes) else stored
        header = pydicom.dcmread(file, specific_tags=["PatientID", "SeriesInstanceUID"], force=True)
        return str(header.get("PatientID") or header.get("SeriesInstanceUID") or "")
    return ""


def _in_units(stored: Array, header: Any, frame: int) -> Array:
    from pydicom.pixels import apply_modality_lut

    # A file of many frames keeps its rescale with the frames.
    shared = header.get("SharedFunctionalGroupsSequence", [])[:1]
    own = header.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for group in (*shared, *own):
        header = next(iter(group.get("PixelValueTransformationSequence", [])), header)
    slope = header.get("RescaleSlope") or 1
    intercept = header.get("RescaleIntercept") or 0
    if (slope, intercept) == (1, 0) and not header.get("ModalityLUTSequence"):
        return stored
    return apply_modality_lut(stored, header)
