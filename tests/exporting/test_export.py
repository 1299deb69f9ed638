"""Exported models, run in onnxruntime, against `predict`."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from safetensors.numpy import load_file

from oodbench import collect_results, export, predict, sweep
from oodbench.core.errors import UserError
from tests.helpers import ROOT, run_here, tiny_sweep, write_images

BACKBONE = f"local-dir:{ROOT / 'tests/data/format1/backbone'}"
PAGE = (ROOT / "docs/shipping.md").read_text()


def test_the_manual_s_story_ends_in_onnxruntime_without_oodbench(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sweep, "launch", run_here)
    hospitals = ["north", "east", "west", "south", "harbour"]
    paths = sorted(write_images(Path("scans"), hospitals, ["healthy", "tumour"], count=15).rglob("*.png"))
    rows = [f"{p},{p.parts[1]},{p.parts[2]},{p.parts[1]}{p.parts[2]}{int(p.stem) // 3}\n" for p in paths]
    Path("scans.csv").write_text(re.search(r"```csv\n(.*\n)", PAGE)[1] + "".join(rows))
    new = write_images(Path("new"), ["any"], ["healthy", "tumour"], side=23, seed=4)
    Path("new_scans").mkdir()
    for number, path in enumerate(sorted(new.rglob("*.png"))):
        shutil.copy(path, f"new_scans/{number:02}.png")
    shutil.copy(ROOT / "docs/examples/hospitals.toml", ".")
    smaller = ["--n_hparams=1", "--n_trials=1", "--steps=150", "--set=dataset_options.image_size=8"]
    smaller += ["--hparams", json.dumps({"backbone": BACKBONE, "lr": 0.1})]

    commands = {"sweep": sweep, "collect_results": collect_results, "predict": predict, "export": export}
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        _, _, module, *flags = shlex.split(line)
        name = module.removeprefix("oodbench.")
        assert commands[name].main(flags + smaller * (name == "sweep")) == 0
    assert "validation_domain selection, balanced accuracy" in capsys.readouterr().out

    (script,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    blocked = "import sys; sys.modules.update(dict.fromkeys(['oodbench', 'torch']))\n"
    printed = subprocess.check_output([sys.executable, "-c", blocked + script], text=True).split()
    predictions = list(csv.DictReader(Path("predictions/predictions.csv").read_text().splitlines()))
    assert printed == [row[key] for row in predictions for key in ("path", "label")]
    assert set(printed[1::2]) == {"healthy", "tumour"}
    card = Path("shipped/README.md").read_text()
    assert all(f"| {name} | training" in card for name in hospitals)
    assert "No domain was held out" in card


@pytest.fixture(scope="module")
def finished(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    rows = {"lora": {"hparams": {"tuning": "lora", "backbone": BACKBONE, "pretrained": True}}, "folded": {}}
    posthoc = {"soup": {"method": "diwa"}, "both": {"method": "ensemble"}, "t3a": {"method": "t3a"}}
    hparams = {"shared_head": True, "freeze_bn": True, "lr": 0.02}
    values = {"rows": rows, "posthoc": posthoc, "dataset_options": {"image_size": 8}, "split": "fixed"}
    run_here(tiny_sweep(images, out, **values, hparams=hparams, test_envs=[0], n_hparams=2, first_checkpoint=6))
    return out


@pytest.mark.parametrize("flags", [["--row=lora", "--posthoc=soup"], ["--row=folded", "--posthoc=both"]])
def test_merged_and_averaged_models_give_predict_s_probabilities(flags, finished, images, tmp_path, capsys):
    export.main(["--input_dir", str(finished), *flags, "--output_dir", str(tmp_path)])
    capsys.readouterr()
    predict.main(["--input_dir", str(finished), *flags, "--images", str(images / "a/dog")])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    pixels = np.stack([Image.open(images / "a/dog" / row["path"]).resize((8, 8), Image.BILINEAR) for row in rows])
    inputs = {"images": pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255}
    odds = np.exp(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)[0])
    assert odds[:, 1] / odds.sum(axis=1) == pytest.approx([float(row["p_dog"]) for row in rows], abs=1e-4)
    assert not [name for name in load_file(tmp_path / "model.safetensors") if "lora" in name]


def test_a_method_that_adapts_predicts_but_is_not_exported(finished, images, tmp_path, capsys):
    flags = ["--input_dir", str(finished), "--row=folded", "--posthoc=t3a"]
    predict.main([*flags, "--images", str(images / "a")])
    assert len(capsys.readouterr().out.splitlines()) == 41
    with pytest.raises(UserError, match="fixed network"):
        export.main([*flags, "--output_dir", str(tmp_path / "out")])
    assert not list(tmp_path.iterdir())
