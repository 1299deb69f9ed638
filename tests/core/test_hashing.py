import os
import shutil

import pytest

from oodbench.core import hashing
from oodbench.core.hashing import model_checksum


def write(path, text="1"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("tick", [0, 2], ids=["remembered", "recent"])
@pytest.mark.parametrize("name", ["net.pth.tar", "weights", "tokenizer/merges.txt", "license_plates.safetensors"])
def test_any_file_counts_even_if_an_edit_keeps_its_size_and_time(tmp_path, monkeypatch, name, tick):
    monkeypatch.setattr(hashing, "_CLOCK_TICK_SECONDS", tick)
    path = write(tmp_path / name)
    before, status = model_checksum(tmp_path), path.stat()
    write(tmp_path / ".new", "2").replace(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert model_checksum(tmp_path) != before


def test_what_is_for_people_and_tools_does_not_count(tmp_path):
    write(tmp_path / "model.bin")
    before = model_checksum(tmp_path)
    for name in (".git/HEAD", ".cache/a.json", "README.md", "LICENSE", "licence-mit.txt", "images/a.PNG"):
        write(tmp_path / name)
    assert model_checksum(tmp_path) == before


def test_links_count_as_what_they_lead_to(tmp_path):
    real, linked = tmp_path / "real", tmp_path / "linked"
    write(real / "unet/weights")
    write(real / "config.json")
    shutil.copytree(real, tmp_path / "copy")
    linked.mkdir()
    for name in ("unet", "config.json"):
        (linked / name).symlink_to(real / name)
    (linked / "loop").symlink_to(linked)
    assert model_checksum(linked) == model_checksum(tmp_path / "copy")
    write(real / "unet/weights", "2")
    assert model_checksum(linked) != model_checksum(tmp_path / "copy")
