"""Every ordinary form of an image gives the same pixels, and anything that would be a guess is refused."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from evenstep_client.protocol.images import decode_image, read_image
from evenstep_client.protocol.messages import InputError

KEY = "observation/image"
PIXELS = np.random.default_rng(0).integers(0, 256, (10, 14, 3), np.uint8)
RGBA = np.dstack([PIXELS, np.full((10, 14), 7, np.uint8)])


def saved(pixels, file_format="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, file_format, **options)
    return file.getvalue()


def png_claiming(width, height):
    """A small file whose header states a size that its data does not have."""
    file = saved(PIXELS)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def sideways_with_exif():
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it a quarter clockwise
    return saved(np.ascontiguousarray(np.rot90(PIXELS)), exif=exif)


SAME_IMAGE = {
    "uint8": PIXELS,
    "lists": PIXELS.tolist(),
    "int64": PIXELS.astype(np.int64),
    "floats to 1": PIXELS.astype(np.float32) / 255,
    "half floats to 1": (PIXELS / 255).astype(np.float16),
    "floats to 255": PIXELS.astype(np.float64),
    "channels first": PIXELS.transpose(2, 0, 1),
    "negative stride": PIXELS[..., ::-1].copy()[..., ::-1],
    "RGBA": RGBA,
    "frames over time": np.stack([255 - PIXELS, PIXELS]),
    "batch of frames": np.stack([255 - PIXELS, PIXELS])[None],
    "Pillow": Image.fromarray(PIXELS),
    "PNG": saved(PIXELS),
    "16-bit PNG": cv2.imencode(".png", PIXELS[..., ::-1].astype(np.uint16) * 257)[1],
    "WebP": saved(PIXELS, "WEBP", lossless=True),
    "BMP": saved(PIXELS, "BMP"),
    "BMP from imencode": cv2.imencode(".bmp", PIXELS[..., ::-1])[1],
    "PNG with alpha": saved(RGBA),
    "PNG with EXIF": sideways_with_exif(),
    "PNG in a memoryview": memoryview(saved(PIXELS)),
    "PNG from imencode": np.frombuffer(saved(PIXELS), np.uint8)[:, None],
}


@pytest.mark.parametrize("form", SAME_IMAGE)
def test_each_form_gives_the_same_pixels(form):
    np.testing.assert_array_equal(decode_image(KEY, SAME_IMAGE[form]), PIXELS, strict=True)


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ((0, 0.2, 1.0000001), (0, 51, 255)),
        ((-1e-7, 0.2, 1), (0, 51, 255)),
        ((-0.009, 0.2, 1.009), (0, 51, 255)),
        ((-2, 51.2, 257), (0, 51, 255)),
        ((0, 1, 2), (0, 1, 2)),
    ],
)
def test_a_slight_overshoot_is_clipped(values, wanted):
    assert (decode_image(KEY, np.full((5, 6, 3), values, np.float32)) == wanted).all()


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_keeps_its_colour_order(progressive):
    orange = np.full((16, 24, 3), (250, 120, 10), np.uint8)
    decoded = decode_image(KEY, saved(orange, "JPEG", quality=95, progressive=progressive))
    np.testing.assert_allclose(decoded.astype(int), orange, atol=2)


@pytest.mark.parametrize("grey", [np.full((5, 6), 100, np.uint8), np.full((5, 6), 100 * 257, np.uint16)])
def test_grey_files_keep_their_brightness(grey):
    np.testing.assert_array_equal(decode_image(KEY, saved(grey)), np.full((5, 6, 3), 100, np.uint8), strict=True)


@pytest.mark.filterwarnings("error")
def test_a_palette_with_transparency_gives_its_colours():
    image = Image.new("P", (6, 5), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    assert (decode_image(KEY, saved(image, transparency=b"\x00\x80")) == (10, 20, 30)).all()


def test_a_file_stays_encoded_on_the_client():
    assert read_image(KEY, bytearray(saved(PIXELS))) == saved(PIXELS)


REFUSED = {
    "a file name": ("scene.png", "got text"),
    "grey array": (PIXELS[..., 0], r"got shape \(10, 14\), need RGB"),
    "colour at either end": (np.zeros((3, 8, 4), np.uint8), "either end"),
    "several robots": (np.zeros((2, 1, 8, 8, 3), np.uint8), "need RGB"),
    "no frames": (np.zeros((0, 8, 8, 3), np.uint8), "need RGB"),
    "no pixels": (np.zeros((0, 8, 3), np.uint8), "got 8x0 pixels"),
    "ragged": ([[1, 2], [3]], "cannot make an array"),
    "mask": (PIXELS > 9, "bool values"),
    "NaN": (np.where(PIXELS > 250, np.nan, 0.5), "got NaN"),
    "normalised": (np.linspace(-1, 1, 90).reshape(5, 6, 3), "from -1 to 1"),
    "normalised by ImageNet": (np.linspace(-2.1, 2.64, 90).reshape(5, 6, 3), "from -2.1 to 2.64"),
    "bright and normalised": (np.full((5, 6, 3), 2.64), "floats up to 2.64"),
    "large overshoot of 1": (np.full((5, 6, 3), 1.1), "floats up to 1.1, too high for 0..1"),
    "large overshoot of 255": (np.full((5, 6, 3), 260.0), "from 260 to 260"),
    "infinity": (np.full((5, 6, 3), np.inf), "from inf to inf"),
    "256": (np.full((5, 6, 3), 256), "from 256 to 256"),
    "16 bits": (np.full((5, 6, 3), 4000, np.uint16), "from 4000 to 4000"),
    **{
        f"{bits} bits of {name} in a 16-bit PNG": (
            cv2.imencode(".png", pixels.astype(np.uint16) << bits - 8)[1],
            "fit 12",
        )
        for bits in (8, 10, 12)
        for name, pixels in (("colour", PIXELS), ("grey", PIXELS[..., 0]), ("RGBA", RGBA))
    },
    "12 bits in Pillow": (Image.fromarray(PIXELS[..., 0].astype(np.uint16) << 4), "fit 12 bits"),
    "half a WebP": (saved(PIXELS, "WEBP")[:-40], "cut-off"),
    "half a BMP": (saved(PIXELS, "BMP")[:-40], "cut-off"),
    "huge array": (np.broadcast_to(np.uint8(0), (6000, 6000, 3)), "6000x6000 pixels.*32 megapixels"),
    "empty file": (b"", "got 0 bytes"),
    "GIF": (saved(PIXELS, "GIF"), "GIF8.*need a JPEG, PNG, WebP or BMP"),
    "half a PNG": (saved(PIXELS)[:200], "cut-off"),
    "half a JPEG": (saved(PIXELS, "JPEG")[:-40], "cut-off"),
    "huge PNG": (png_claiming(8000, 5000), "8000x5000 pixels.*32 megapixels"),
    "enormous PNG": (png_claiming(60_000, 60_000), "32 megapixels"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_doubtful_image_is_refused_by_name(form):
    value, message = REFUSED[form]
    with pytest.raises(InputError, match=f"^{KEY}: .*{message}"):
        decode_image(KEY, value)
