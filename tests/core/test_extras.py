"""A feature whose libraries are missing names its extra, before anything is fetched or run."""

import pytest

from oodbench import export
from oodbench.core.errors import UserError
from oodbench.jobs.planner import plan_sweep
from tests.helpers import tiny_sweep


@pytest.fixture(autouse=True)
def without_extras(monkeypatch):
    monkeypatch.setattr("oodbench.core.extras.find_spec", lambda _: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"hparams": {"backbone": "open_clip:owner/name"}}, "clip extra: pip install open_clip_torch,"),
        ({"hparams": {"tuning": "lora"}}, "lora extra: pip install peft,"),
        (
            {"dsi": {"mine": {"denoiser": {"kind": "stable_diffusion"}}}},
            "stable-diffusion extra: pip install transformers peft,",
        ),
        ({"tracking": ["wandb"]}, "wandb extra"),
        ({"tracking": ["tensorboard"]}, "tensorboard extra"),
    ],
)
def test_planning_names_it(values, message, images, tmp_path):
    with pytest.raises(UserError, match=message):
        plan_sweep(tiny_sweep(images, tmp_path, **values))


def test_exporting_names_it(tmp_path):
    with pytest.raises(UserError, match="export extra: pip install onnx onnxscript onnxruntime,"):
        export.main(["--input_dir", str(tmp_path), "--output_dir", str(tmp_path / "out")])
