"""A stage whose results change must raise its revision. The algorithms have a test of their own."""

import pytest
from safetensors.numpy import load_file

from oodbench.core import layout
from oodbench.core.files import read_json
from oodbench.jobs.stages import STAGES
from oodbench.results.records import read_run
from tests.helpers import ROOT, TINY_DDPM, run_here, tiny_sweep
from tests.revisions import check_outputs

STORED = ROOT / "tests/data/stage_revisions.json"
UNGUARDED = {name for name, stage in STAGES.items() if stage.fills_a_cache}
"""What they store shows in the train stage's outputs."""


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    root, out = ROOT / "tests/data/format1", tmp_path_factory.mktemp("stages")
    sweep = tiny_sweep(
        root / "pictures",
        out,
        dataset_options={"image_size": 8},
        hparams={"backbone": f"local-dir:{root / 'backbone'}", "pretrained": True, "lr": 1e-4, "batch_size": 8},
        test_envs=[2],
        holdout_fraction=0.5,
        steps=3,
        variation={"expansion": True, "delta": 0.0},
        dsi={"ddpm": {"denoiser": TINY_DDPM | {"widths": [8]}, "groups": "pooled", "threshold": 1.0}},
        plugins=[str(ROOT / "docs/examples/my_posthoc.py")],
        posthoc={"brighter": {"method": "Brighten"}},
    )
    folders = {job.stage: out / job.key for job in run_here(sweep).jobs}
    record = read_run(folders["train"]).checkpoints[-1].values
    (block,) = map(load_file, out.glob("transfer/*/test-2-0.safetensors"))

    def scores(stage):
        test = read_json(folders[stage] / f"{stage}.json")["models"][0]["results"][0]["test"]
        return {key: test[key] for key in ("accuracy", "base_accuracy", "corrected", "spoilt", "images")}

    return {
        "train": {key: record[key] for key in ("loss", "env0_out_acc", "env2_in_acc", "env2_out_acc")},
        "diffusion": {"losses": read_json(folders["diffusion"] / layout.LOSSES)},
        "expansion": {
            name: values.mean() for name, values in load_file(folders["expansion"] / layout.EXPANSION).items()
        },
        "select": {
            key: read_json(folders["select"] / layout.SELECTION)["picks"]["validation"][key]
            for key in ("step", "score")
        },
        "transfer": {name: values[:3] for name, values in block.items()},
        "dsi": scores("dsi"),
        "posthoc": scores("posthoc"),
    }


@pytest.mark.parametrize("name", [name for name in STAGES if name not in UNGUARDED])
def test_its_outputs_belong_to_its_revision(name, outputs):
    check_outputs(STORED, name, STAGES[name].revision, outputs[name], rtol=2e-3, atol=1e-3)
