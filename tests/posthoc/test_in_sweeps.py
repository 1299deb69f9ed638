"""The methods in whole sweeps: what they are scored on, what chooses their settings, and what they share."""

import shutil
from statistics import fmean

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from sklearn.metrics import log_loss

from oodbench.core.errors import UserError
from oodbench.datasets.corruptions import Corruption
from oodbench.networks.frozen import FrozenBackbone
from oodbench.posthoc.deploying import logits_for, network_for
from oodbench.reports import Report
from oodbench.results.choosing import Query, choose
from oodbench.results.collection import Collection
from oodbench.results.posthoc import AS_TRAINED, read_all_applied
from oodbench.results.predictions import read_predictions
from oodbench.training.models import Classifier
from tests.helpers import dataset, run_here, stamps, tiny_sweep
from tests.networks.tiny_clip import save_clip

EVERY_METHOD = {
    "views": {"method": "views", "choose": {"flip": [False, True]}},
    "blur": {"method": "blur", "choose": {"sigma": [0.0, 1.0]}},
    "fda": {"method": "fda", "choose": {"beta": [0.0, 0.1]}},
    "adabn": {"method": "adabn", "choose": {"batch_size": [4, 32]}},
    "tent": {"method": "tent", "choose": {"lr": [0.0, 1e-3]}},
    "t3a": {"method": "t3a", "choose": {"filter_k": [1, -1]}},
    "ensemble": {"method": "ensemble", "choose": {"size": [1, 2]}},
    "diwa": {"method": "diwa", "choose": {"soup": ["uniform", "restricted"]}},
}
SOUP_READY = {"freeze_bn": True, "shared_head": True, "data_augmentation": False}


def some(*names):
    return {name: EVERY_METHOD[name] for name in names}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    backbone = save_clip(tmp_path_factory.mktemp("clip"))
    return {"backbone": backbone, "pretrained": True, "tuning": "head", "head_init": "zero_shot", **SOUP_READY}


@pytest.fixture(scope="module")
def validated(images, tmp_path_factory):
    """Trained on a, validated on b and tested on c."""
    values = {"split": "fixed", "test_envs": [2], "validation_envs": [1], "selection": ["validation_domain"]}
    out = tmp_path_factory.mktemp("validated")
    run_here(tiny_sweep(images, out, n_hparams=2, metric="nll", hparams=SOUP_READY, posthoc=EVERY_METHOD, **values))
    return out


def pixels_of(images, env, indices):
    domain = dataset(images, image_size=16).load(0).domains[env]
    return np.stack([domain.read(int(index)) for index in indices])


def as_floats(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_the_validation_domain_chooses_the_lowest_loss(validated, name):
    choice = choose(validated, Query(name, "validation_domain"))
    pick, applied, tried = choice.pick, choice.applied, choice.tried
    assert all(own.parts.keys() == {"test", "validation_domain"} for own in applied.tried)
    losses = [own.parts["validation_domain"].value("nll") for own in applied.tried]
    assert tried is applied.tried[np.argmin(losses)]
    stored = applied.predictions(tried)
    assert tried.test.accuracy == stored.hits.mean()
    assert tried.test.value("nll") == pytest.approx(log_loss(stored.labels, stored.probabilities))
    assert tried.test.base_accuracy == pick.checkpoint.accuracy(2, "in")
    assert applied.chosen("validation_domain", "accuracy") is None


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_outside_the_sweep_it_predicts_the_same(validated, images, name):
    choice = choose(validated, Query(name, "validation_domain"))
    stored = choice.applied.predictions(choice.tried)
    # Shuffled, these are the sweep's own stream.
    back = np.random.default_rng(0).permutation(len(stored)).argsort()
    pixels = pixels_of(images, 2, stored.indices[back])
    logits = logits_for(choice, pixels)
    assert logits.softmax(dim=1).numpy() == pytest.approx(stored.probabilities[back], abs=2e-3)
    if name in ("views", "blur", "ensemble", "diwa"):
        network = network_for(choice)
        torch.testing.assert_close(network(as_floats(pixels).to(network.device)).cpu(), logits, atol=1e-3, rtol=0)
    else:
        with pytest.raises(UserError, match="fixed network"):
            network_for(choice)


def test_the_cost_counts_cached_passes_and_stays_out_of_the_record(validated):
    for name in ("views", "ensemble"):
        applied = choose(validated, Query(name, "validation_domain")).applied
        single, double = (own.test for own in applied.tried)
        assert double.seconds_per_image > 0 and single.base_seconds_per_image > 0
        assert "seconds" not in (applied.folder / "posthoc.json").read_text()
    assert applied.timed_on


def test_with_no_test_domain_the_validation_splits_are_scored(images, tmp_path):
    run_here(tiny_sweep(images, tmp_path, split="all", steps=2, hparams=SOUP_READY, posthoc=EVERY_METHOD))
    (group,) = Collection.read(tmp_path).groups
    for name in EVERY_METHOD:
        applied, tried = group.applied("validation", name)
        assert tried.test.images == len(applied.predictions(tried)) == 3 * 8
        assert tried.test.accuracy == tried.parts["validation"].accuracy
        assert tried.test.base_accuracy == pytest.approx(group.pick("validation").score)


def test_leave_one_out_scores_settings_with_the_runs_that_did_without_each_domain(images, probe, tmp_path):
    posthoc = some("blur", "diwa", "fda") | {"wise_ft": {"method": "wise_ft", "choose": {"alpha": [1.0, 0.0]}}}
    values = {"test_envs": [0], "n_hparams": 2, "selection": ["leave_one_out"], "hparams": probe, "posthoc": posthoc}
    run_here(tiny_sweep(images, tmp_path, **values))
    (group,) = Collection.read(tmp_path).groups
    pick, by_hand = group.pick("leave_one_out"), []
    for name in ("blur", "wise_ft"):  # Their first settings change nothing, so they score what the rule did.
        assert group.applied("leave_one_out", name)[0].tried[0].parts["leave_one_out"].accuracy == pytest.approx(
            pick.score
        )

    stand_ins = [
        run for run in group.runs if run.slot.auxiliary and run.slot.hparams_seed == pick.run.slot.hparams_seed
    ]
    for run in stand_ins:
        (env,) = set(run.slot.test_envs) - {0}
        seen = read_predictions(run.folder).get(f"env{env}_in", pick.checkpoint.step)
        blurred = gaussian_filter(as_floats(pixels_of(images, env, seen.indices)), (0, 0, 1, 1), mode="nearest")
        logits = Classifier(run.folder / f"step{pick.checkpoint.step}.safetensors")(torch.from_numpy(blurred))
        by_hand.append((logits.argmax(dim=1).cpu().numpy() == seen.labels).mean())
    applied, _ = group.applied("leave_one_out", "blur")
    assert len(by_hand) == 2 and applied.tried[1].parts["leave_one_out"].accuracy == pytest.approx(fmean(by_hand))
    assert all(group.applied("leave_one_out", name) for name in posthoc)


def test_a_frozen_backbone_embeds_a_view_once_for_all_rows_trials_and_targets(images, probe, tmp_path, monkeypatch):
    values = {"n_trials": 2, "steps": 1, "algorithms": ["ERM", "VREx"], "hparams": probe, "test_envs": [0, 1]}
    run_here(tiny_sweep(images, tmp_path, **values))
    embedded, embed = [], FrozenBackbone.embed
    monkeypatch.setattr(FrozenBackbone, "embed", lambda *given: embedded.append(len(given[1])) or embed(*given))
    run_here(tiny_sweep(images, tmp_path, **values, posthoc={"flip": {"method": "views"}, **some("t3a")}))
    timing_batch = 64
    assert [count for count in embedded if count != timing_batch] == [32, 8] * 2
    choice = choose(tmp_path, Query("flip", algorithm="VREx", test_domain=1, trial_seed=1))
    stored = choice.applied.predictions(choice.tried)
    direct = logits_for(choice, pixels_of(images, 1, stored.indices))
    assert direct.softmax(dim=1).numpy() == pytest.approx(stored.probabilities, abs=2e-3)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_corruption_retrains_nothing_and_touches_only_the_test_domain(images, probe, tmp_path, is_frozen):
    values = {"test_envs": [2], "metric": "nll", "hparams": probe if is_frozen else {}, "posthoc": some("blur")}
    run_here(tiny_sweep(images, tmp_path, **values))
    trained, ((clean,), _) = stamps(tmp_path, "*/results.jsonl"), read_all_applied(tmp_path)
    corruption = Corruption(kind="impulse_noise", severity=5)
    options = {"image_size": 16, "corruption": corruption.model_dump()}
    run_here(tiny_sweep(images, tmp_path, **values, dataset_options=options))
    assert stamps(tmp_path, "*/results.jsonl") == trained

    groups = {group.protocol.corruption: group for group in Collection.read(tmp_path).groups}
    assert groups[None].applied("validation", "blur")[0].folder == clean.folder
    applied, tried = groups[corruption].applied("validation", AS_TRAINED)
    stored = applied.predictions(tried)
    pixels = np.stack([corruption.apply(image) for image in pixels_of(images, 2, stored.indices)])
    expected = Classifier(applied.members[0].checkpoint(tmp_path))(as_floats(pixels)).softmax(dim=1).cpu()
    assert stored.probabilities == pytest.approx(expected.numpy(), abs=1e-3)
    cells = Report(tmp_path, ["validation"]).frame()
    shown = cells[cells["posthoc"].fillna("") == ""]["mean"]
    alone = clean.tried[0].test.value("nll")
    assert sorted(shown) == pytest.approx(sorted([alone, tried.test.value("nll")]), abs=1e-3)
    corrupted, _ = groups[corruption].applied("validation", "blur")
    for before, after in zip(clean.tried, corrupted.tried, strict=True):
        assert before.parts["validation"] == after.parts["validation"]
        assert before.test.value("nll") != after.test.value("nll")


def test_a_deleted_or_damaged_cache_changes_nothing(images, tmp_path):
    values = {"test_envs": [2], "posthoc": some("views")}
    run_here(tiny_sweep(images, tmp_path, **values))
    (path,) = tmp_path.glob("posthoc/*/posthoc.json")
    before = path.read_text()
    shutil.rmtree(tmp_path / "posthoc")
    for cached in tmp_path.glob("posthoc_cache/*/*.safetensors"):
        cached.write_bytes(cached.read_bytes()[:20])
    run_here(tiny_sweep(images, tmp_path, **values))
    assert path.read_text() == before
