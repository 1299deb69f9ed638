"""Downloads from a server on this machine."""

import hashlib
import io
import json
import shutil
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from oodbench import download
from oodbench.core.errors import UserError
from oodbench.datasets.builtin.published import PACS, DomainNet
from oodbench.datasets.download.fetching import install
from oodbench.datasets.download.sources import SOURCES, Archive
from tests.datasets.builtin.stand_ins import write_wilds
from tests.helpers import SHARED_DATA, dataset, needs_shared_data, write_images

LINKS = {archive.name: archive.urls for source in SOURCES.values() for archive in source.archives}


class Server(HTTPServer):
    """Serves `files` with ranges, and drops the connection halfway through the paths in `flaky`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.flaky, self.offsets = {}, set(), []
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path not in self.server.files:
            return self.send_error(404)
        data = self.server.files[self.path]
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        self.server.offsets.append(start)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(data) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()
        self.wfile.write(data[start : len(data) * 3 // 4 if self.path in self.server.flaky else None])
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(autouse=True)
def no_public_links(monkeypatch):
    for name, source in SOURCES.items():
        monkeypatch.setitem(SOURCES, name, replace(source, archives=[replace(a, urls=[]) for a in source.archives]))


@pytest.fixture(scope="module")
def pacs_zip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pacs")
    write_images(folder / "in/kfold", PACS.counts, count=12, side=96)
    return Path(shutil.make_archive(folder / "PACS", "zip", folder / "in"))


def pacs_at(*urls, checksum=None):
    return replace(SOURCES["PACS"], archives=[Archive("PACS.zip", urls, checksum)])


def sizes(data_dir, name="PACS"):
    return [len(domain) for domain in dataset(name, data_dir).load(0).domains]


def tar_of(members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return data.getvalue()


def test_dead_wrong_and_corrupt_mirrors_are_passed_over(server, pacs_zip, tmp_path):
    data = pacs_zip.read_bytes()
    server.files = {"/page": b"<html>Quota exceeded</html>", "/corrupt": data[:999] + b"x" + data[1000:], "/good": data}
    urls = [f"{server.url}/{name}" for name in ("gone", "page", "corrupt", "good")]
    install(pacs_at(*urls, checksum=f"md5:{hashlib.md5(data).hexdigest()}"), tmp_path)
    assert sizes(tmp_path) == [24] * 4
    assert (tmp_path / "PACS/sketch").is_dir()
    assert not (tmp_path / ".PACS.download").exists()


def test_a_broken_download_resumes(server, pacs_zip, tmp_path):
    server.files, server.flaky = {"/zip": pacs_zip.read_bytes()}, {"/zip"}
    with pytest.raises(UserError, match=f"could not download PACS.zip .{server.url}/zip.*--archive"):
        install(pacs_at(f"{server.url}/zip"), tmp_path)
    assert not (tmp_path / "PACS").exists()
    server.flaky = set()
    install(pacs_at(f"{server.url}/zip"), tmp_path)
    assert server.offsets[-1] > 0
    assert sizes(tmp_path) == [24] * 4


def test_the_command_with_a_mirror_an_archive_and_a_check(server, pacs_zip, tmp_path, capsys, monkeypatch):
    def run(folder, *flags):
        return download.main(["--dataset", "PACS", "--data_dir", str(tmp_path / folder), *map(str, flags)])

    server.files = {"/PACS.zip": pacs_zip.read_bytes()}
    assert run("mirrored", "--mirror", server.url) == 1
    assert (
        "differs from the published dataset: sketch has 24 images, not the published 3,929" in capsys.readouterr().out
    )

    monkeypatch.setattr(PACS, "counts", dict.fromkeys(PACS.counts, 24))
    monkeypatch.setattr(PACS, "n_classes", 2)
    assert run("by hand", "--archive", pacs_zip) == run("by hand", "--check") == 0
    assert pacs_zip.exists()
    victim = tmp_path / "by hand/PACS/photo/dog/003.png"
    victim.write_bytes(victim.read_bytes()[:5000])
    assert run("by hand", "--archive", pacs_zip) == 0
    with pytest.raises(UserError, match=r"photo/dog/003\.png"):
        run("by hand", "--check")


@pytest.mark.parametrize(
    ("member", "message"), [("../../../escaped.txt", "cannot unpack"), ("VLCS/x.txt", "does not hold PACS")]
)
def test_an_unsafe_or_wrong_archive_installs_nothing(member, message, tmp_path):
    (tmp_path / "given.tar").write_bytes(tar_of({member: b"text"}))
    with pytest.raises(UserError, match=message):
        install(SOURCES["PACS"], tmp_path / "data", [tmp_path / "given.tar"])
    assert not list(tmp_path.rglob("*.txt"))
    assert not (tmp_path / "data/PACS").exists()


def test_camera_traps_are_sorted_by_their_annotations(tmp_path):
    picture = (write_images(tmp_path / "source", count=1) / "a/cat/000.png").read_bytes()
    shots = [(location, category) for location in (38, 43, 46, 100, 7) for category in (1, 2, 3)]
    annotations = {
        "images": [
            {"id": str(n), "file_name": f"{n}.jpg", "location": location} for n, (location, _) in enumerate(shots)
        ],
        "annotations": [{"image_id": str(n), "category_id": category} for n, (_, category) in enumerate(shots)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}, {"id": 3, "name": "car"}],
    }
    members = [
        {f"eccv_18_all_images_sm/{n}.jpg": picture for n in range(len(shots))},
        {"eccv_18_annotation_files/train_annotations.json": json.dumps(annotations).encode()},
    ]
    paths = [tmp_path / archive.name for archive in SOURCES["TerraIncognita"].archives]
    for path, content in zip(paths, members, strict=True):
        path.write_bytes(tar_of(content))
    install(SOURCES["TerraIncognita"], tmp_path / "data", paths)
    assert sizes(tmp_path / "data", "TerraIncognita") == [2] * 4


def test_imagenet_s_archive_of_archives(tmp_path):
    path = tmp_path / "train.tar"
    path.write_bytes(tar_of({"n01443537.tar": tar_of({"1.JPEG": b"pixels"})}))
    with pytest.raises(UserError, match=r"the md5 of train\.tar is"):
        install(SOURCES["ImageNet"], tmp_path, [path])
    install(replace(SOURCES["ImageNet"], archives=[Archive("train.tar", [])]), tmp_path, [path])
    assert (tmp_path / "imagenet/train/n01443537/1.JPEG").read_bytes() == b"pixels"


def test_a_wilds_archive_is_installed_and_a_wrong_one_is_not(tmp_path, capsys):
    write_wilds(tmp_path / "source")
    right, wrong = (
        shutil.make_archive(tmp_path / name, "tar", tmp_path / "source" / name)
        for name in ("camelyon17_v1.0", "waterbirds_v1.0")
    )
    flags = ["--dataset", "Camelyon17", "--data_dir", str(tmp_path / "data"), "--archive"]
    with pytest.raises(UserError, match="it has no patches"):
        download.main([*flags, wrong])
    download.main([*flags, right])
    assert "hospital_0 16, hospital_3 16, hospital_4 16, hospital_1 16, hospital_2 16" in capsys.readouterr().out


@needs_shared_data
def test_digits_takes_whichever_parts_can_be_had(server, tmp_path, capsys):
    (tmp_path / "MNIST").symlink_to(SHARED_DATA / "MNIST")
    arrays = io.BytesIO()
    savemat(arrays, {"X": np.zeros((32, 32, 3, 7), np.uint8), "y": np.arange(7)})
    server.files = {"/SynthDigits.zip": tar_of({"synth_test_32x32.mat": arrays.getvalue()})}
    assert download.main(["--dataset", "Digits", "--data_dir", str(tmp_path), "--mirror", server.url]) == 1
    printed = capsys.readouterr().out
    assert "SYN 7" in printed
    assert "SVHN is left out" in printed


@pytest.mark.parametrize(
    ("duplicates", "treatment"), [(0, "are not in this copy"), (2, "are kept"), (4, "may or may not")]
)
def test_a_check_says_what_became_of_domain_net_s_duplicates(duplicates, treatment, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(DomainNet, "counts", dict.fromkeys(DomainNet.counts, 2))
    monkeypatch.setattr(DomainNet, "duplicates", [2] * 6)
    write_images(tmp_path / "domain_net", DomainNet.counts, count=1 + duplicates // 2)
    download.main(["--dataset", "DomainNet", "--data_dir", str(tmp_path), "--check"])
    assert f"duplicates that DomainBed deletes {treatment}" in capsys.readouterr().out


def test_the_publisher_s_link_comes_before_copies():
    assert "0B81rNlvomiwed0V1YUxQdC1uOTg" in LINKS["office_home.zip"][0]
    assert "yann.lecun.com" in LINKS["t10k-images-idx3-ubyte.gz"][0]
    assert not [urls for urls in LINKS.values() if urls and "huggingface.co" in urls[0]]
