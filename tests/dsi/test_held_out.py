"""DSI's settings chosen on training domains that are in turn unseen, and DSI on corrupted test images."""

import pytest
import torch

from oodbench.core.errors import UserError
from oodbench.dsi.logit_blocks import LogitBlock
from oodbench.jobs.planner import plan_sweep
from oodbench.reports import Report
from tests.helpers import EXACT, TINY, run_here, tiny_sweep

TUNED = EXACT["exact"] | {"sampler": {"steps": 1}, "choose": {"start_times": [[0.05], [0.5]]}}


def held_out_sweep(images, folder, **variant):
    return tiny_sweep(images, folder, test_envs=["c"], selection=["leave_one_out"], dsi={"own": TUNED | variant})


def test_no_denoiser_has_seen_the_domain_that_scores_a_setting(images, tmp_path):
    plan = run_here(held_out_sweep(images, tmp_path))
    fitted_to = {job.id: job.spec["envs"] for job in plan.jobs if job.stage == "diffusion"}
    (spec,) = (job.spec for job in plan.jobs if job.stage == "dsi")
    assert fitted_to[spec["options"]["sources"][0][1]] == [0, 1]
    assert {env: fitted_to[own["sources"][0][1]] for env, own in spec["options_without"].items()} == {
        "0": [1],
        "1": [0],
    }

    applied, chosen = Report(tmp_path).collection.groups[0].applied("leave_one_out", "own")
    blocks = [LogitBlock.load(path) for path in tmp_path.glob("transfer/*/leave_one_out-*")]
    assert len(blocks) == 2
    for tried in applied.tried:
        (time,) = tried.setting["start_times"]
        hits = [(own.original + own.transferred[time][:, 0]).argmax(dim=1) == own.labels for own in blocks]
        score = tried.parts["leave_one_out"].accuracy
        assert score == pytest.approx(torch.cat(hits).double().mean().item())
        assert score <= chosen.parts["leave_one_out"].accuracy


@pytest.mark.parametrize("variant", [{"choose": {"every_subset": True}}, {"members": ["a"], "groups": "per_domain"}])
def test_members_that_a_fold_lacks_are_refused(images, tmp_path, variant):
    with pytest.raises(UserError, match="without each source in turn"):
        plan_sweep(held_out_sweep(images, tmp_path, **variant))


def test_a_corruption_has_its_own_transfers_and_logits(images, tmp_path):
    noise = {"corruption": {"kind": "gaussian_noise", "severity": 5}}
    for options in ({}, noise):
        sweep = tiny_sweep(
            images, tmp_path, test_envs=["c"], dsi=EXACT, dataset_options=TINY["dataset_options"] | options
        )
        run_here(sweep)
    clean, noisy = (LogitBlock.load(path) for path in tmp_path.glob("transfer/*/test-2-0.safetensors"))
    assert not torch.allclose(clean.original, noisy.original)
    assert not torch.allclose(clean.transferred[0.6], noisy.transferred[0.6])
    assert len(list(tmp_path.glob("diffusion/*"))) == 1
