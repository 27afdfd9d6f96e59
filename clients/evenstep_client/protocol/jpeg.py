"""Tells a JPEG that lost data from one that is only untidy, as webcams' frames are.

Pillow fills in what is missing and says nothing. simplejpeg passes on libjpeg-turbo's first warning, which may be about
harmless padding and hide a later one. Only the server has simplejpeg, so it is imported on first use.
"""

import io
import re
from typing import Any

from numpy.typing import NDArray
from PIL import Image

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_JFIF_VERSION = re.compile(rb"\A(....JFIF\0).", re.DOTALL)  # any but 1 draws a warning, and changes nothing else
_START, _END, _SCAN, _RESTART_0, _PROGRESSIVE, _JFIF = 0xD8, 0xD9, 0xDA, 0xD0, 0xC2, 0xE0
_BASELINE, _HUFFMAN = 0xC0, 0xC4
_STANDARD_CODE_COUNTS = bytes.fromhex("0002010303020403050504040000017d")  # of JPEG's table K.5, by code length
_GAP = bytes(64)  # with that table, blocks in a row whose every coefficient is -1
_MAX_MARKERS = 20_000  # of an untidy file; a webcam writes one for each row of blocks, or a few
_KEPT_ZEROS = 4  # coded data may itself end in a few
_MAX_STRAY_BYTES = 64  # more, and not zeros, are the rest of another frame
_LOSS = re.compile("premature end|bad huffman|bad arithmetic|instead of rst|inconsistent progression", re.IGNORECASE)
_STRAY = re.compile(r"(\d+) extraneous bytes")
_FILLER = bytes(range(101, 229, 2))  # any coded data that is not flat grey


class TornJpeg(Exception):
    pass


def strict_pixels(file: bytes) -> NDArray[Any] | None:
    """RGB, or None if the decoder has anything to say about the file. May raise `TornJpeg`."""
    import simplejpeg

    try:
        pixels = simplejpeg.decode_jpeg(file, strict=True)
    except ValueError:
        return None
    _check_no_gap(file)
    return pixels


def without_padding(file: bytes) -> bytes:
    """Raises `TornJpeg` unless what is left holds the whole image. Padding goes first, since zeros decode as data."""
    import simplejpeg

    tidy = _rewritten(file, b"")
    try:
        simplejpeg.decode_jpeg(tidy, "GRAY", min_height=1, min_width=1, min_factor=8, strict=True)
    except ValueError as warning:
        stray = _STRAY.search(str(warning))
        if _LOSS.search(str(warning)) or (stray and int(stray[1]) > _MAX_STRAY_BYTES):
            raise TornJpeg from None
        # A decoder never reads past the end of whole data, so nothing that is put there can change the image.
        if _thumbnail(tidy) != _thumbnail(_rewritten(file, _FILLER)):
            raise TornJpeg from None
    _check_no_gap(tidy)
    return tidy


def _check_no_gap(file: bytes) -> None:
    """Zeros in place of a lost packet often decode without a warning. Only optimised tables code real images so."""
    at, is_baseline, tables = 2, False, []
    for _ in range(_MAX_MARKERS):
        if not (found := _MARKER.search(file, at)):
            return
        start, marker = found.start(), file[found.start() + 1]
        at = start + 2 + int.from_bytes(file[start + 2 : start + 4], "big")
        is_baseline |= marker == _BASELINE
        if marker == _HUFFMAN:
            tables.append(_STANDARD_CODE_COUNTS in file[start:at])
        if marker == _SCAN:
            is_standard = is_baseline and (not tables or any(tables))
            if is_standard and file.find(_GAP, at, file.find(bytes([0xFF, _END]), at)) >= 0:
                raise TornJpeg
            return


def _rewritten(file: bytes, filler: bytes) -> bytes:
    """With an end marker, and with `filler` in place of the padding after each segment of coded data."""
    pieces, at, restarts = [file[:2]], 2, 0
    in_scan = is_progressive = False
    for _ in range(_MAX_MARKERS):
        found = _MARKER.search(file, at)
        start, marker = (found.start(), file[found.start() + 1]) if found else (len(file), _END)
        if marker == _START or (is_progressive and not found):  # whole scans could be missing
            raise TornJpeg
        due = _RESTART_0 + restarts % 8
        if in_scan:
            coded = file[at:start].rstrip(b"\xff")
            pieces += [coded[: len(coded.rstrip(b"\0")) + _KEPT_ZEROS], filler]
        if _RESTART_0 <= marker < _RESTART_0 + 8:
            if marker != due:
                raise TornJpeg
            at, restarts = start + 2, restarts + 1
        else:
            if in_scan and filler:  # read only if the scan lacks its last intervals
                pieces += [bytes([0xFF, due]), filler]
            if marker == _END:
                return b"".join([*pieces, bytes([0xFF, _END])])
            at, restarts = start + 2 + int.from_bytes(file[start + 2 : start + 4], "big"), 0
            in_scan, is_progressive = marker == _SCAN, is_progressive or marker == _PROGRESSIVE
        pieces.append(_JFIF_VERSION.sub(b"\\1\x01", file[start:at]) if marker == _JFIF else file[start:at])
    raise TornJpeg


def _thumbnail(file: bytes) -> bytes:
    with Image.open(io.BytesIO(file), formats=("JPEG",)) as image:
        image.draft(image.mode, (1, 1))
        return image.tobytes()
