"""10- to 14-bit data in 16-bit files looks like its 8-bit twin."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from oodbench.core.errors import UserError
from oodbench.datasets.reading.decoding import decode
from tests.helpers import dataset


def colour_png(path, values):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.with_suffix(".png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def tiff(width, height, bits, samples, body, compression=1):
    tags = {256: width, 257: height, 258: bits, 259: compression, 262: 1 + (samples == 3), 273: 8, 277: samples}
    tags |= {278: height, 279: len(body)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)


def colour_tiff(path, values, pack=bytes, compression=1):
    body = pack(values.astype("<u2").tobytes())
    path.with_suffix(".tif").write_bytes(tiff(values.shape[1], len(values), 16, 3, body, compression))


WRITERS = {
    "grey PNG": lambda path, values: Image.fromarray(values[..., 0]).save(path.with_suffix(".png")),
    "grey TIFF": lambda path, values: Image.fromarray(values[..., 0]).save(path.with_suffix(".tif")),
    "grey PGM": lambda path, values: Image.fromarray(values[..., 0].astype(np.int32)).save(path.with_suffix(".pgm")),
    "colour PNG": colour_png,
    "colour TIFF": colour_tiff,
    "colour TIFF, deflated": lambda path, values: colour_tiff(path, values, zlib.compress, 8),
}


def write_scans(root, kind, limits):
    """An image for each limit, in domain/class order."""
    made = []
    for place, limit in zip(["a/x", "a/y", "b/x", "b/y"], limits, strict=True):
        (root / place).mkdir(parents=True)
        values = np.random.default_rng(len(made)).integers(limit // 2, limit, (4, 6, 3), np.uint16)
        WRITERS[kind](root / place / "scan", values)
        made.append(values if "colour" in kind else values[..., [0, 0, 0]])
    return made


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("kind", WRITERS)
def test_one_scale_serves_the_bright_and_the_dark(kind, bits, tmp_path):
    made = write_scans(tmp_path, kind, [2**bits, 2**bits // 8, 2**bits // 2, 2**bits // 4])
    contents = dataset(tmp_path).load(0)
    assert contents.bit_depth == bits
    for values, (domain, image) in zip(made, [(d, i) for d in contents.domains for i in (0, 1)], strict=True):
        np.testing.assert_allclose(domain.read(image), values >> (bits - 8), atol=1)


def test_a_stated_depth_changes_pixels_and_fingerprints_and_a_dark_domain_is_named(tmp_path):
    write_scans(tmp_path, "grey PNG", [65535, 4096, 4096, 4096])
    found, stated = dataset(tmp_path).load(0), dataset(tmp_path, bit_depth=12).load(0)
    assert "images of b are nearly black" in found.cautions[0].text
    assert found.domains[1].read(0).max() <= 16 < 127 <= stated.domains[1].read(0).min()
    assert found.domains[1].fingerprint != stated.domains[1].fingerprint


@pytest.mark.parametrize("bit_depth", [10, 16])
@pytest.mark.parametrize(
    "data", [tiff(2, 1, 12, 1, b"\xff\xf8\x00\0"), b"P5 2 1 4095\n\x0f\xff\x08\x00"], ids=["TIFF", "PGM"]
)
def test_a_file_that_states_its_depth_keeps_it(data, bit_depth):
    assert decode(data, "name", 224, bit_depth)[0, :, 0].tolist() == [255, 128]


def test_negative_values_are_refused_not_clipped(tmp_path):
    Image.fromarray(np.array([[-1000, 3000]], np.int32)).save(tmp_path / "ct.tif")
    with pytest.raises(UserError, match="from -1000 to 3000"):
        decode((tmp_path / "ct.tif").read_bytes(), "ct.tif", 224)
