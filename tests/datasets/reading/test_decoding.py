import io
import logging
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from oodbench.core.errors import UserError
from oodbench.datasets.reading.decoding import decode, read_header
from oodbench.datasets.reading.metadata import plain_size
from tests.helpers import run_here, tiny_sweep, write_images

# Left half dark, right half light, so that a turn or an inversion shows.
GREY = np.repeat([[40] * 24 + [200] * 24], 32, axis=0).astype(np.uint8)
COLOUR = np.dstack([GREY, 255 - GREY, np.full_like(GREY, 90)])


def saved(image, file_format, **options):
    data = io.BytesIO()
    image.save(data, file_format, **options)
    return data.getvalue()


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(Image.fromarray(np.rot90(COLOUR)), "JPEG", exif=exif, quality=100, subsampling=0)


def noise_jpeg():
    return saved(Image.fromarray(np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8)), "JPEG")


def png_with(kind, body, before=b"IDAT", damage=0):
    data = saved(Image.fromarray(COLOUR), "PNG")
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body) ^ damage)
    return data[: data.index(before) - 4] + chunk + data[data.index(before) - 4 :]


def jpeg_with(marker, body):
    data = sideways()
    return data[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + data[2:]


LARGE = b"name\0\0" + zlib.compress(bytes(3 * 2**20))
OPAQUE = np.where(GREY > 100, 255, 0).astype(np.uint8)
CASES = {
    "greyscale": (saved(Image.fromarray(GREY), "PNG"), np.dstack([GREY] * 3)),
    "palette": (saved(Image.fromarray(COLOUR).quantize(4), "PNG"), COLOUR),
    "CMYK": (saved(Image.fromarray(COLOUR).convert("CMYK"), "JPEG", quality=100), COLOUR),
    "RGBA": (saved(Image.fromarray(np.dstack([COLOUR, OPAQUE])), "PNG"), np.where(OPAQUE[..., None], COLOUR, 255)),
    "transparent colour": (
        saved(Image.fromarray(GREY), "PNG", transparency=40),
        np.dstack([np.where(OPAQUE, GREY, 255)] * 3),
    ),
    "16-bit PNG": (saved(Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"), np.dstack([GREY] * 3)),
    "16-bit TIFF": (saved(Image.fromarray(GREY.astype(np.uint16) * 257), "TIFF"), np.dstack([GREY] * 3)),
    "large text": (png_with(b"zTXt", LARGE), COLOUR),
    "large text after the pixels": (png_with(b"zTXt", LARGE, before=b"IEND"), COLOUR),
    "large profile": (png_with(b"iCCP", LARGE), COLOUR),
    "damaged text": (png_with(b"tEXt", b"name\0text", damage=1), COLOUR),
    "short resolution": (png_with(b"pHYs", b"\0"), COLOUR),
    "broken EXIF in a PNG": (png_with(b"eXIf", b"junk"), COLOUR),
    "short JFIF": (jpeg_with(0xE0, b"JFIF"), COLOUR),
    "short profile": (jpeg_with(0xE2, b"ICC_PROFILE\0"), COLOUR),
    "EXIF rotation": (sideways(), COLOUR),
    "broken EXIF": (saved(Image.fromarray(COLOUR), "JPEG", exif=b"Exif\0\0junk", quality=100, subsampling=0), COLOUR),
}


@pytest.mark.parametrize("case", CASES)
def test_an_image_loads_as_it_looks_whatever_its_name(case):
    data, expected = CASES[case]
    np.testing.assert_allclose(decode(data, "n02105855_2933.JPEG", 224), expected, atol=3)
    assert read_header(data, "name")[0] == (48, 32)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_is_pillow_s(file_format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(Image.open(io.BytesIO(noise_jpeg())).crop((0, 0, 9, 5)), file_format, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        np.testing.assert_array_equal(decode(data, "name", 224), expected)
        assert read_header(data, "name")[0] == expected.size


@pytest.mark.parametrize("options", [{"format": "PNG"}, {"format": "JPEG"}, {"format": "JPEG", "progressive": True}])
def test_the_quick_header_is_pillow_s_and_survives_any_cut(options):
    for width, height in np.random.default_rng(0).integers(1, 700, (5, 2)).tolist():
        Image.new("RGB", (width, height)).save(data := io.BytesIO(), **options)
        assert plain_size(data.getvalue()) == Image.open(data).size == (width, height)
    assert {plain_size(data.getvalue()[:length]) for length in range(700)} == {None, (width, height)}


def test_truncated_jpegs_load_and_are_counted(tmp_path, caplog):
    data = noise_jpeg()
    np.testing.assert_array_equal(decode(data[:-300], "short", 224)[:96], decode(data, "whole", 224)[:96])
    root = write_images(tmp_path / "data", seed=11)
    for name in ("a/cat/cut.jpg", "b/dog/cut.jpg"):
        (root / name).write_bytes(data[:-300])
    with caplog.at_level(logging.INFO, "oodbench"):
        run_here(tiny_sweep(root, tmp_path / "out", test_envs=[0], steps=1))
    assert "2 truncated JPEGs" in caplog.text


def huge_png():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an image"),
        (huge_png(), "over the limit"),
        (noise_jpeg()[:2000], "over half of the picture is missing"),
        (saved(Image.open(io.BytesIO(noise_jpeg())), "PNG")[:-3000], "truncated"),
    ],
    ids=["empty", "huge", "mostly missing", "truncated PNG"],
)
def test_a_bad_image_is_named_before_training_starts(data, message, tmp_path):
    root = write_images(tmp_path / "data")
    (root / "c/dog/bad.jpg").write_bytes(data)
    with pytest.raises(UserError, match=f"c/dog/bad.jpg: .*{message}"):
        run_here(tiny_sweep(root, tmp_path / "out"))
    assert not list(tmp_path.glob("out/*/results.jsonl"))
