"""Bad input gets one clear line before any job starts."""

import pytest

from oodbench import sweep
from oodbench.core.errors import UserError
from tests.helpers import EXACT, run_command, tiny_values, write_toml

MISTAKES = [
    ({"algorithms": ["CORRAL"]}, "unknown algorithm 'CORRAL'; did you mean 'CORAL'?"),
    ({"datasets": ["pacs"]}, "unknown dataset 'pacs'; did you mean 'PACS'?"),
    ({"datasets": ["no/such/folder"]}, "dataset no/such/folder does not exist"),
    ({"datasets": ["PACS"]}, "PACS needs --data_dir"),
    ({"datasets": ["PACS"], "data_dir": "nowhere"}, "nowhere does not exist"),
    ({"n_trails": 2}, "unknown key 'n_trails'; did you mean 'n_trials'?"),
    ({"steps": "many"}, "steps: should be a valid integer, not 'many'"),
    ({"steps": 0}, "steps: should be greater than or equal to 1"),
    ({"algorithms": "ERM"}, "algorithms: should be a valid list, not 'ERM'"),
    ({"selection": ["oracel"]}, "did you mean 'oracle'?"),
    ({"test_envs": [3]}, "unknown toy domain 3; choose from: a, b, c"),
    ({"hparams": {"batchsize": 8}}, "did you mean 'batch_size'?"),
    ({"hparams": {"lr": "1e-3"}}, "hyperparameter lr should be of type float, not '1e-3'"),
    ({"hparams": {"batch_size": 2.5}}, "batch_size should be of type int"),
    ({"hparams": {"lr": -1}}, "lr should be in [0, inf]"),
    ({"hparams": {"resnet18": True}}, "resnet18 contradicts the backbone cnn7"),
    ({"hparams": {"backbone": "resnet34.tv_1k", "pretrained": True}}, "did you mean 'resnet34.tv_in1k'?"),
    ({"algorithms": ["SANDMask"], "hparams": {"tau": 1}}, "never trains"),
    ({"per_algorithm": {"ERM": {"hparams": {"irm_lambda": 1}}}}, "unknown hyperparameter 'irm_lambda'"),
    ({"search": {"lr": {"uniform": [1, 1]}}}, "search.lr: the range [1.0, 1.0] is empty"),
    ({"dataset_options": {"imagesize": 8}}, "dataset_options: unknown key 'imagesize'; did you mean 'image_size'?"),
    ({"precision": "bf16"}, "bf16 gradients are unreliable on images under 17 pixels"),
    ({"holdout_fraction": 0.01}, "40 images, too few for a validation split"),
    ({"split": "single_source", "selection": ["variation"]}, "variation is undefined with one training domain"),
    ({"dsi": {"x": {"denoiser": {"kind": "dpm"}}}}, "dsi.x.denoiser: unknown kind 'dpm'; did you mean 'ddpm'?"),
    ({"dsi": {"x": {"denoiser": {"kind": "ddpm", "step": 1}}}}, "unknown key 'step'; did you mean 'steps'?"),
    ({"dsi": {"x": {"denoiser": {"kind": "ddpm", "max_time": 0.3}}}}, "beyond the max_time"),
    ({"dsi": {"x": {"denoiser": {"kind": "ddpm", "widths": [8] * 7}}}}, "cannot halve"),
    ({"dsi": {"x": {"denoiser": {"kind": "ddpm"}, "models": {"a": "./gone"}}}}, "neither a folder nor a hub id"),
    (
        {"dsi": {"x": {**EXACT["exact"], "groups": "poled"}}},
        "dsi.x.groups: unknown value 'poled'; did you mean 'pooled'?",
    ),
    ({"dsi": {"x": {**EXACT["exact"], "members": ["source"]}}}, "did you mean 'sources'?"),
    ({"dsi": {"x": {**EXACT["exact"], "start_times": [50]}}}, "dsi.x.start_times: should be less than or equal to 1"),
    ({"dsi": {"x": {"denoiser": {"kind": "ddpm"}, "groups": "pooled", "models": {"pooled": "a/b"}}}}, "may have seen"),
    ({"dsi": {"x": {"denoiser": {"kind": "ddpm"}, "groups": [["a", "b"]], "models": {"a+b": "a/b"}}}}, "may have seen"),
    ({"slurm": {"options": {"comment": "a\nrm -r x"}}}, "should be one line"),
    ({"plugins": ["gone.py"]}, "gone.py does not exist"),
    ({"algorithms": ["Logit_Norm"]}, "unknown algorithm 'Logit_Norm'; choose from: "),
    ({"algorithms": ["ERM2"]}, "needs @ALGORITHMS.register, and its file named with --plugin"),
    ({"datasets": ["my_image"]}, "unknown dataset 'my_image'; choose from: "),
    ({"datasets": ["Terra"]}, "did you mean 'TerraIncognita'?"),
    ({"hparams": {"backbone": "qqq"}}, "it is like none of the"),
    ({"hparams": {"n_trials": 1}}, "n_trials goes above the file's first [table]"),
    ({"dataset_options": {"steps": 1}}, "steps goes above the file's first [table]"),
    ({"dsi": {"x": {**EXACT["exact"], "choose": {"workers": 1}}}}, "workers goes above the file's first [table]"),
    ({"command_launcher": "multi_gpu"}, "found no GPU"),
    ({"n_hparams": 10**12}, "over the limit of 200,000"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_a_mistake_in_the_file(mistake, message, images, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    file = write_toml(tmp_path / "sweep.toml", tiny_values(images, tmp_path / "out", **mistake))
    with pytest.raises(UserError) as raised:
        sweep.main(["launch", str(file)])
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lauch", "demo"], "did you mean 'launch'?"),
        (["launch", "dmeo"], "did you mean 'demo'?"),
        (["launch", "demo", "--n_trails", "1"], "did you mean '--n_trials'?"),
        (["launch", "demo", "--hparams", "{lr: 1}"], "not valid JSON"),
        (["launch", "demo", "--slurm_time", "5"], "needs --command_launcher slurm"),
        (["launch", "--data_dir", "mine"], "or --dataset with a name or your own folder (--data_dir only"),
        (["launch", "--plugin", "mine.py", "mine.toml"], "mine.toml was read as a flag's value"),
        (["launch", "--dry_run", "mine.toml"], "the sweep file mine.toml does not exist"),
        (["launch", "demo", "--image_size", "8"], "unknown flag '--image_size'; choose from: "),
        (["status", "--output_dir", "nowhere"], "no sweep has been launched"),
    ],
)
def test_a_mistake_on_the_command_line(arguments, message, tmp_path):
    result = run_command("sweep", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_flag_overrides_the_file_as_windows_saves_it(tmp_path, capsys):
    (tmp_path / "sweep.toml").write_bytes(b'\xef\xbb\xbfdatasets = ["PACS"]\r\nn_trials = 5\r\nn_hparams = 2\r\n')
    sweep.main(["launch", str(tmp_path / "sweep.toml"), "--n_trials", "1", "--algorithms", "ERM", "IRM", "--dry_run"])
    assert "train 16" in " ".join(capsys.readouterr().out.split())


def test_one_domain_is_not_a_dataset(images):
    with pytest.raises(UserError, match="a looks like one domain"):
        sweep.main(["launch", "--dataset", str(images / "a"), "--dry_run"])
