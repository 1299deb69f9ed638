"""Run folders with accuracies of the test's choosing."""

import json

import numpy as np
from safetensors.numpy import save_file

from oodbench.core import layout
from oodbench.results.protocol import Protocol
from oodbench.results.variations import variation_figures

PROTOCOL = {
    "dataset": "toy",
    "data": "0",
    "domains": ["a", "b", "c"],
    "network": {"backbone": "cnn7"},
    "checkpoint_freq": 1,
    "holdout_fraction": 0.2,
}


def write_run(
    root, validation, test, *, algorithm="ERM", target=0, trial=0, draw=0, features=None, done=True, **protocol
):
    """One checkpoint for each validation accuracy. `features` are its lists of (variation, informativeness)."""
    protocol = Protocol(**{**PROTOCOL, "steps": len(validation), **protocol})
    folder = root / f"run{len(list(root.iterdir())):03}"
    folder.mkdir()
    args = {
        "algorithm": algorithm,
        "test_envs": [target],
        "hparams_seed": draw,
        "trial_seed": trial,
        "auxiliary": False,
    }
    header = {"format_version": 1, "args": args, "hparams": {"lr": 0.1 * draw}, "protocol": protocol.model_dump()}
    per_feature = {
        str(step): np.array(pairs, np.float32).T[[0, 1, 0]].copy() for step, pairs in enumerate(features or [])
    }
    lines = []
    for step, (seen, unseen) in enumerate(zip(validation, test, strict=True)):
        record = {f"env{env}_out_acc": seen for env in range(len(protocol.domains))}
        record |= {"step": step, f"env{target}_in_acc": unseen, f"env{target}_out_acc": unseen}
        if features:
            record |= variation_figures(per_feature[str(step)], 0.3)
        lines.append(json.dumps(record | header) + "\n")
    (folder / layout.RESULTS).write_text("".join(lines))
    save_file(per_feature, folder / layout.FEATURES)
    if done:
        (folder / layout.DONE).touch()
    return folder


def write_dsi(run, accuracy, variant="sd", step=0):
    record = json.loads((run / layout.RESULTS).read_text().splitlines()[step])
    args, protocol = record["args"], Protocol(**record["protocol"])
    (target,) = args["test_envs"]
    base = record[f"env{target}_in_acc"]
    test = {"accuracy": accuracy, "base_accuracy": base, "images": 100, "denoiser_calls": 8, "level_shares": [0.5, 0.5]}
    test |= {
        "corrected": round(100 * (accuracy - base)) + 20,
        "spoilt": 20,
        "preservation": [1, 0.5],
        "correction": [0, None],
    }
    model = {"run_id": run.name, "step": step, "rules": ["validation"], "samples": "none"}
    setting = {"start_times": [0.2], "threshold": 1.0, "members": ["sources"], "confidence": "max_prob"}
    sources = [env for env in range(len(protocol.domains)) if env != target]
    values = {
        "slot": [protocol.key, args["algorithm"], sources, [target], args["trial_seed"]],
        "target": target,
        "variant": variant,
        "rules": ["validation"],
        "denoiser": "ddpm",
        "classes": ["_x", "$y^"],
        "models": [{**model, "results": [{"setting": setting, "test": test}]}],
    }
    (run.parent / "dsi" / run.name).mkdir(parents=True)
    (run.parent / "dsi" / run.name / layout.DSI_RESULTS).write_text(json.dumps(values))
