"""Run folders with accuracies of the test's choosing."""

import json

import numpy as np
from safetensors.numpy import save_file

from oodbench.core import layout
from oodbench.results.predictions import Predictions, PredictionSet, split_name
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import Recipe, Row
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


def write_predicted_run(root, validation, test, *, target=0, metric="accuracy", row=None, store=True, **options):
    """`validation` and `test` are each checkpoint's (logits, labels). `row` holds fields of the run's `Row`."""
    scored = [[Predictions.of(z, y, np.arange(len(y))) for z, y in own] for own in (validation, test)]
    folder = write_run(root, *([p.hits.mean() for p in own] for own in scored), target=target, **options)
    records = [json.loads(line) for line in (folder / layout.RESULTS).read_text().splitlines()]
    protocol, algorithm = Protocol(**records[0]["protocol"]), records[0]["args"]["algorithm"]
    fields = {"label": algorithm, "n_training": len(protocol.domains) - 1, "rule_settings": {"metric": metric}}
    own = Row(recipe=Recipe(protocol=protocol, algorithm=algorithm), **fields | (row or {}))
    header = {"format_version": 2, "row": own.model_dump()}
    (folder / layout.RESULTS).write_text("".join(json.dumps(record | header) + "\n" for record in records))
    stored = PredictionSet()
    for step, (seen, unseen) in enumerate(zip(*scored, strict=True)):
        stored.add(split_name(target, "in"), step, unseen)
        for env in range(len(protocol.domains)):
            stored.add(split_name(env, "out"), step, unseen if env == target else seen)
    if store:
        stored.write(folder)
    return folder


def answers(right_by_class, sizes, sharpness=2.0):
    """Logits and labels, with that many of each class's images right and the others taken for the next class."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    right = np.concatenate([np.arange(size) < n for n, size in zip(right_by_class, sizes, strict=True)])
    return sharpness * np.eye(len(sizes))[np.where(right, labels, (labels + 1) % len(sizes))], labels


def write_dsi(run, accuracy, variant="sd", step=0, level_shares=(0.5, 0.5)):
    record = json.loads((run / layout.RESULTS).read_text().splitlines()[step])
    args, protocol = record["args"], Protocol(**record["protocol"])
    (target,) = args["test_envs"]
    base = record[f"env{target}_in_acc"]
    test = {
        "accuracy": accuracy,
        "base_accuracy": base,
        "images": 100,
        "denoiser_calls": 8,
        "level_shares": level_shares,
    }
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
