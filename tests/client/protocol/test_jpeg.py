"""A JPEG that lost data is refused. One that is whole, however untidy, gives the pixels that Pillow gives."""

import io
import re

import numpy as np
import pytest
from PIL import Image, ImageOps

from evenstep_client.protocol.images import decode_image
from evenstep_client.protocol.messages import InputError

END = b"\xff\xd9"
RESTART = re.compile(rb"\xff[\xd0-\xd7]")
SCENE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 61, 3), np.uint8)).resize((245, 203))


def saved(image=SCENE, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def pillows(file):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))


def without_huffman_tables(file):
    """As in Motion JPEG, which implies the standard ones."""
    return file[: file.index(b"\xff\xc4")] + file[file.index(b"\xff\xda") :]


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(exif=exif)


PLAIN, RESTARTED = saved(), saved(restart_marker_rows=1)
WHOLE = {
    "plain": PLAIN,
    "restart markers": RESTARTED,
    "4:4:4": saved(subsampling=0),
    "4:2:2": saved(subsampling=1),
    "progressive": saved(progressive=True),
    "grey": saved(SCENE.convert("L")),
    "CMYK": saved(SCENE.convert("CMYK")),
    "sideways": sideways(),
    "no Huffman tables": without_huffman_tables(PLAIN),
}
UNTIDY = {
    "clean": lambda file: file,
    "zeros after the end": lambda file: file + bytes(5000),
    "an older frame after the end": lambda file: file + PLAIN[1000:],
    "zeros before the end": lambda file: file[:-2] + bytes(5000) + END,
    "fill bytes before the end": lambda file: file[:-2] + b"\xff" * 500 + END,
    "stray bytes before the end": lambda file: file[:-2] + b"\x5a" * 20 + END,
    "stray bytes before restarts": lambda file: RESTART.sub(lambda found: b"\x5a" * 12 + found[0], file),
    "zeros in the header": lambda file: file.replace(b"\xff\xda", bytes(4) + b"\xff\xda", 1),
    "an unknown JFIF version": lambda file: file.replace(b"JFIF\0\x01", b"JFIF\0\x02"),
}
TORN = {
    "a tenth and the end marker": lambda file: file[: len(file) // 10] + END,
    "half and zeros": lambda file: file[: len(file) // 2] + bytes(10 * len(file)),
    "half, zeros and the end marker": lambda file: file[: len(file) // 2] + bytes(10 * len(file)) + END,
    "a gap": lambda file: file[: len(file) // 3] + file[len(file) // 3 + 3072 :],
    "the last 200 bytes": lambda file: file[:-202] + END,
    "half and another frame": lambda file: file[: len(file) // 2] + file,
    "half and most of another frame": lambda file: file[: len(file) // 2] + file[len(file) // 4 :],
}


@pytest.mark.parametrize("untidy", UNTIDY)
@pytest.mark.parametrize("kind", WHOLE)
def test_a_whole_jpeg_gives_pillows_pixels(kind, untidy):
    np.testing.assert_array_equal(decode_image("image", UNTIDY[untidy](WHOLE[kind])), pillows(WHOLE[kind]), strict=True)


def test_a_whole_frame_needs_no_end_marker():
    np.testing.assert_array_equal(decode_image("image", PLAIN[:-2] + bytes(5000)), pillows(PLAIN))


@pytest.mark.parametrize("untidy", ["clean", "stray bytes before restarts", "an unknown JFIF version"])
@pytest.mark.parametrize("tear", TORN)
@pytest.mark.parametrize("kind", ["plain", "restart markers", "no Huffman tables"])
def test_a_torn_jpeg_is_refused_even_behind_a_harmless_warning(kind, tear, untidy):
    with pytest.raises(InputError, match="^image: got a damaged or cut-off"):
        decode_image("image", UNTIDY[untidy](TORN[tear](WHOLE[kind])))


def test_zeros_in_place_of_a_packet_are_refused_wherever_they_are():
    for start in range(1000, len(PLAIN) - 1000, 500):
        with pytest.raises(InputError, match="lacks part of its image"):
            decode_image("image", PLAIN[:start] + bytes(100) + PLAIN[start + 100 :])


def test_a_flat_image_may_be_coded_as_zeros():
    file = saved(Image.new("RGB", (640, 360)), optimize=True)
    assert bytes(1000) in file
    np.testing.assert_array_equal(decode_image("image", file), pillows(file))


def test_eight_lost_intervals_are_noticed_though_the_markers_still_count_up():
    marks = [found.start() for found in RESTART.finditer(RESTARTED)]
    torn = RESTARTED[: marks[2]] + RESTARTED[marks[10] :]
    with pytest.raises(InputError, match="lacks part of its image"):
        decode_image("image", UNTIDY["stray bytes before restarts"](torn))
