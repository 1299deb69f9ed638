"""What DomainBed's records leave unsaid."""

import json
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from oodbench.results.protocol import network_of
from oodbench.results.recipes import Damaged

Record = dict[str, Any]
_RUN_KEYS = ("dataset", "algorithm", "test_envs", "hparams_seed", "trial_seed")


def check_format(record: Record, path: Path) -> None:
    """Forks keep the file's name and change what is in it."""
    args = record["args"]
    if "real_test_envs" in args or "train_out" in record:
        raise Damaged(
            f"{path} was written by SWAD's code or a fork of it, such as MIRO's. oodbench does not read that format,"
            " whose records describe the plain model and not the averaged one"
        )
    wanted = [f"env{env}_{part}_acc" for env in args.get("test_envs", ()) for part in ("in", "out")]
    absent = [key for key in _RUN_KEYS if key not in args] + [key for key in wanted if key not in record]
    if absent:
        raise Damaged(f"{path} is not in DomainBed's format, perhaps because a fork wrote it: it has no {absent[0]}")


def furthest_attempt(records: list[Record], path: Path) -> tuple[list[Record], bool]:
    """DomainBed appends when a run is started again in its folder. Also says whether no later attempt follows."""
    starts = [0, *(at for at in range(1, len(records)) if records[at]["step"] <= records[at - 1]["step"])]
    if len({str((records[at]["hparams"], [records[at]["args"][key] for key in _RUN_KEYS])) for at in starts}) > 1:
        raise Damaged(f"{path} holds records of different runs")
    start, stop = max(pairwise([*starts, len(records)]), key=lambda span: (records[span[1] - 1]["step"], span))
    return records[start:stop], stop == len(records)


def reached_the_end(records: list[Record]) -> bool:
    """Before 2021 the last step was evaluated only if it fell on a checkpoint."""
    args, last = records[0]["args"], records[-1]["step"]
    interval = args.get("checkpoint_freq") or (last - records[-2]["step"] if len(records) > 1 else 1)
    return not args.get("steps") or last + (1 if "task" in args else interval) >= args["steps"]


def stated_hparams(record: Record) -> str:
    """Its --hparams, which is all that it records of a recipe."""
    stated = record["args"].get("hparams") or "{}"
    values = json.loads(stated) if isinstance(stated, str) else stated
    return json.dumps(values, sort_keys=True) if values else ""


def protocol_of(record: Record) -> dict[str, Any]:
    args, hparams = record["args"], record["hparams"]
    network = network_of(hparams)
    # Before these switches existed, BatchNorm was always frozen, the head linear and the weights torchvision's.
    network.setdefault("freeze_bn", True)
    network.setdefault("nonlinear_classifier", False)
    if "MNIST" in args["dataset"]:
        network["backbone"] = "mnist_cnn"
    elif hparams.get("vit"):
        network["backbone"] = "dinov2_vitb14"
    elif hparams.get("resnet50_augmix"):
        network["backbone"] = "resnet50.ram_in1k"
    else:
        network.setdefault("backbone", "resnet18.tv_in1k" if hparams.get("resnet18") else "resnet50.tv_in1k")
    if args.get("task", "domain_generalization") != "domain_generalization" or args.get("uda_holdout_fraction"):
        network["task"] = f"{args.get('task')} ({args.get('uda_holdout_fraction')} unlabelled)"
    n_domains = sum(key.startswith("env") and key.endswith("_out_acc") for key in record)
    return {
        "dataset": args["dataset"],
        "data": "unknown",
        "domains": _domains(args["dataset"], n_domains),
        "network": network,
        "steps": args.get("steps"),
        "checkpoint_freq": args.get("checkpoint_freq"),
        "holdout_fraction": args.get("holdout_fraction", 0.2),
        "harness": "DomainBed",
    }


@cache
def _domains(dataset: str, n_domains: int) -> list[str]:
    """Its records number the domains without naming them."""
    from oodbench.datasets import DATASETS, DatasetRef

    names = DATASETS[dataset](DatasetRef(name=dataset, cache_dir="")).domain_names if dataset in DATASETS else ()
    return list(names) if len(names) == n_domains else [f"env{env}" for env in range(n_domains)]
