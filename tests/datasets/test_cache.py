import os

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import Resize

from oodbench.core.errors import UserError
from oodbench.datasets import DatasetRef, cache, open_dataset
from oodbench.datasets.reading import stored_index
from tests.helpers import dataset, records, run_here, stamps, tiny_sweep, write_images


def test_cached_pixels_are_torchvision_s_resize(tmp_path):
    folder = dataset(write_images(tmp_path, side=40), image_size=24)
    contents = folder.load(0)
    pixels = cache.ImageCache(folder, contents).images(contents.domains[1], 24)[np.array([13])]
    np.testing.assert_array_equal(pixels[0], Resize((24, 24))(Image.open(tmp_path / "b/dog/001.png")))


def test_streaming_gives_the_records_of_the_cache_and_writes_nothing_beside_the_data(tmp_path, monkeypatch):
    root = write_images(tmp_path / "data", side=30)
    before = stamps(root, "**/*")
    run_here(tiny_sweep(root, tmp_path / "cached", cache_dir=str(tmp_path / "roomy"), test_envs=[0]))
    monkeypatch.setattr(cache, "memory_bytes", lambda: 1000)
    run_here(tiny_sweep(root, tmp_path / "streamed", cache_dir=str(tmp_path / "tight"), test_envs=[0]))
    assert len(list(tmp_path.glob("roomy/images/*.npy"))) == 6
    assert not list(tmp_path.glob("tight/images/*.npy"))
    assert records(tmp_path / "streamed") == records(tmp_path / "cached") != {}
    assert stamps(root, "**/*") == before


def test_later_runs_read_no_image_file(images, tmp_path, monkeypatch):
    run_here(tiny_sweep(images, tmp_path / "first", test_envs=[0], steps=1))
    for name in ("decode", "read_header"):
        monkeypatch.setattr(stored_index, name, None)
    run_here(tiny_sweep(images, tmp_path / "second", test_envs=[1], steps=1))
    assert len(records(tmp_path / "second")) == 1


def test_a_change_that_keeps_size_and_date_is_still_seen(tmp_path):
    path = write_images(tmp_path) / "a/cat/extra.bmp"
    Image.new("RGB", (16, 16), "red").save(path)
    status, before = path.stat(), dataset(tmp_path).load(0)
    Image.new("RGB", (16, 16), "blue").save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = dataset(tmp_path).load(0)
    assert [a.fingerprint == b.fingerprint for a, b in zip(before.domains, after.domains, strict=True)] == [
        False,
        True,
        True,
    ]
    with pytest.raises(UserError, match="changed after it was indexed"):
        before.domains[0].read(12)


def cache_in(folder, images):
    own = open_dataset(DatasetRef(name=str(images), cache_dir=str(folder), options={"image_size": 8}))
    contents = own.load(0)
    return cache.ImageCache(own, contents), contents.domains


def test_a_read_only_cache_serves_what_it_has_and_streams_the_rest(tmp_path, monkeypatch):
    root = write_images(tmp_path / "data")
    filled, domains = cache_in(tmp_path / "cache", root)
    expected = filled.images(domains[0], 8)[np.arange(24)]
    write_images(root, ["d"], seed=1)
    before = stamps(tmp_path / "cache", "**/*")
    # File modes would not stop a test that runs as root.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    shared, domains = cache_in(tmp_path / "cache", root)
    for domain in domains:
        shared.prepare(domain, [8])
    assert [isinstance(shared.images(domain, 8), np.memmap) for domain in domains] == [True, False, False, False]
    np.testing.assert_array_equal(shared.images(domains[0], 8)[np.arange(24)], expected)
    assert stamps(tmp_path / "cache", "**/*") == before


def test_a_node_that_is_overtaken_leaves_the_other_s_file_in_place(tmp_path):
    path = tmp_path / "cache" / "pixels"
    with cache.filling(tmp_path / "first node.lock", [path]) as slow:
        slow[path].write(b"half")
        with cache.filling(tmp_path / "second node.lock", [path]) as quick:
            quick[path].write(b"all of it")
        inode = path.stat().st_ino
    assert (path.read_bytes(), path.stat().st_ino, os.listdir(path.parent)) == (b"all of it", inode, ["pixels"])
