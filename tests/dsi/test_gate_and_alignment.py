"""The reconstruction gate and aligned heads, in a sweep and on new pictures, and what a sweep's DSI costs."""

import logging
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

from oodbench.core.errors import UserError
from oodbench.diffusion.exact import ExactDenoiser
from oodbench.dsi import DSI
from oodbench.dsi.alignment import Head
from oodbench.dsi.logit_blocks import LogitBlock
from oodbench.dsi.scoring import explore
from oodbench.dsi.settings import Variant
from oodbench.jobs.planner import plan_sweep
from oodbench.reports import Report
from tests.helpers import run_here, tiny_sweep, write_images

GATED = {"denoiser": {"kind": "exact"}, "gate": "reconstruction", "start_times": [0.003], "threshold": 1.0}
VARIANTS = {"gated": GATED, "aligned": {**GATED, "align": True, "align_images": 24}}


def brighten_half(domain):
    """Half of its pictures leave the training domains' range, and the others become copies of training pictures."""
    for number, path in enumerate(sorted(domain.glob("*/*"))):
        pixels = np.array(Image.open(domain.parent / "a" / path.relative_to(domain)))
        Image.fromarray(255 - pixels // 8 if number % 2 else pixels // 2 * 2).save(path)


def gated_sweep(images, folder):
    return tiny_sweep(images, folder, split="fixed", test_envs=["c", "d"], dsi=VARIANTS)


@pytest.fixture(scope="module")
def shifted(tmp_path_factory):
    images = write_images(tmp_path_factory.mktemp("data") / "toy", "abcd")
    brighten_half(images / "c")
    return images


@pytest.fixture(scope="module")
def finished(shifted, tmp_path_factory):
    run_here(gated_sweep(shifted, folder := tmp_path_factory.mktemp("gated")))
    return folder


def applied(folder, variant, target=2):
    (group,) = (group for group in Report(folder).collection.groups if group.target == target)
    return group.applied("validation", variant)


def pictures_of(paths):
    return torch.stack([torch.tensor(np.array(Image.open(path))) for path in paths]).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_sweep_explore_and_new_pictures_agree(finished, shifted, variant, monkeypatch):
    job, tried = applied(finished, variant)
    block = LogitBlock.load(finished / job.entry["logits"] / "test-2-0.safetensors")
    pictures = pictures_of(np.array(sorted(shifted.glob("c/*/*")))[block.indices])
    calls, predict = [], ExactDenoiser.predict
    monkeypatch.setattr(ExactDenoiser, "predict", lambda self, x, t: calls.append(len(x)) or predict(self, x, t))
    prediction = DSI.from_sweep(finished, dsi=variant, test_domain="c")(pictures)

    moved = prediction.levels == 1
    assert moved[block.indices % 2 == 1].all()
    assert moved[block.indices % 2 == 0].double().mean() < 0.3
    ensemble = torch.cat([block.original[:, None], block.transferred[0.003]], dim=1).mean(dim=1)
    torch.testing.assert_close(prediction.logits, ensemble.where(moved[:, None], block.original), atol=1e-4, rtol=0)
    # Two sources: one call each for the gate, and three for a transfer, as the start time leaves three noise levels.
    assert sum(calls) == 2 * (len(pictures) + 3 * moved.sum())
    explored = explore(job.folder)
    for figures in (tried.test.as_json(), explored):
        assert figures["denoiser_calls"] == pytest.approx(sum(calls) / len(pictures))
        assert figures["accuracy"] == pytest.approx((prediction.labels == block.labels).double().mean().item())


def test_each_test_domain_has_its_own_samples(finished):
    files = [finished / applied(finished, "gated", target)[0].entry["samples"] for target in (2, 3)]
    assert files[0] != files[1]
    assert load_file(files[0])["0.003/"].float().mean() > 180


def test_no_test_image_sets_the_gate_or_a_head(finished, shifted, tmp_path):
    other = shutil.copytree(shifted, tmp_path / "data/toy")
    write_images(other, "cd", seed=9)
    run_here(gated_sweep(other, tmp_path / "out"))

    def fitted(folder):
        logits = folder / applied(folder, "aligned")[0].entry["logits"]
        return [path.read_bytes() for path in [logits / "calibration.safetensors", *sorted(logits.glob("heads/*"))]]

    assert fitted(tmp_path / "out") == fitted(finished)
    assert len(set(fitted(finished))) == 3


def test_explore_refuses_reconstructions_that_were_not_made(finished):
    with pytest.raises(UserError, match=r"reconstructions at 0\.5"):
        explore(applied(finished, "gated")[0].folder, start_times=[0.5])


def dimmed(images, start_time):
    return images * (1 - start_time)


def colours(images):
    return images.mean(dim=(2, 3))


def test_any_translator_s_gate_passes_the_stated_share_of_source_images():
    source = torch.linspace(0, 1, 201).view(-1, 1, 1, 1).expand(-1, 3, 2, 2)
    dsi = DSI(colours, [dimmed], gate="reconstruction", gate_quantile=0.9, threshold=0.0)
    with pytest.raises(UserError, match="not calibrated"):
        dsi(source)
    assert dsi.calibrate(source)(source).levels.tolist() == [0] * 181 + [1] * 20


def test_a_head_is_logistic_regression_on_top_of_the_classifier():
    features, silent = 5 + 3 * torch.rand(90, 3, generator=torch.Generator().manual_seed(0)), torch.zeros(90, 3)
    labels, centred = features.argmax(dim=1), features - features.mean(dim=0)
    inputs = np.column_stack([centred / centred.square().mean().sqrt(), np.ones(90)])
    expected = LogisticRegression(fit_intercept=False, tol=1e-8).fit(inputs, labels).predict_proba(inputs)
    head = Head.fit([(features, silent)], labels)
    np.testing.assert_allclose(head(features, silent).softmax(dim=1), expected, atol=2e-3)

    already_right = 30.0 * torch.eye(3)[labels]
    assert Head.fit([(features, already_right)], labels).weight.abs().max() < 1e-4


def test_a_folder_s_faults_and_an_idle_dsi_are_named(shifted, tmp_path, caplog):
    folder = shutil.copytree(shifted / "a/cat", tmp_path / "new")
    (folder / "000-faulty.jpg").write_text("<html>404 Not Found</html>")
    dsi = DSI(colours, [dimmed], threshold=0.1, classes=["r", "g", "b"], image_size=16)
    with caplog.at_level(logging.WARNING):
        frame = dsi.predict_folder(folder)
    assert "000-faulty.jpg" in caplog.text
    assert "transferred nothing" in caplog.text
    assert list(frame.columns) == ["path", "label", "confidence", "level", "p_r", "p_g", "p_b"]
    expected = colours(pictures_of(folder / path for path in frame["path"])).softmax(dim=1)
    np.testing.assert_allclose(frame[["p_r", "p_g", "p_b"]], expected, atol=1e-6)
    assert len(frame) == 12

    caplog.clear()
    DSI(colours, [dimmed], threshold=1.0, image_size=16).predict_folder(folder)
    assert "transferred nothing" not in caplog.text
    with pytest.raises(UserError, match="no picture"):
        dsi.predict_folder(folder / "000-faulty.jpg")


def test_pictures_are_read_at_the_stated_bit_depth(tmp_path):
    Image.fromarray(np.full((16, 16), 4095, np.uint16)).save(tmp_path / "white.png")
    seen = []
    DSI(lambda images: seen.append(images) or colours(images), image_size=16, bit_depth=12).predict_folder(tmp_path)
    assert seen[0].min() == 1


def test_the_transfer_batch_size_is_in_no_id(shifted, tmp_path):
    def ids(**more):
        return [job.id for job in plan_sweep(tiny_sweep(shifted, tmp_path, dsi={"own": GATED | more})).jobs]

    assert ids() == ids(transfer_batch_size=2)
    assert len({tuple(own) for own in (ids(), ids(align=True), ids(gate_quantile=0.5), ids(gate="confidence"))}) == 4


def test_the_gate_can_be_chosen_and_an_idle_key_is_refused():
    plain = {"denoiser": {"kind": "exact"}}
    choose = {"gate": ["confidence", "reconstruction"], "gate_quantile": [0.5, 0.95]}
    dumps = [setting.model_dump() for setting in Variant.parse(plain | {"choose": choose}).settings(["a"])]
    gates = [(dump.get("gate"), dump.get("gate_quantile")) for dump in dumps]
    assert gates == [(None, None), ("reconstruction", 0.5), ("reconstruction", 0.95)]
    for idle in ({"gate_quantile": 0.5}, {"align_images": 8}):
        with pytest.raises(UserError, match="has no effect"):
            Variant.parse(plain | idle)
