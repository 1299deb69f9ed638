"""What DomainBed's records leave unsaid."""

from functools import cache
from pathlib import Path
from typing import Any

from oodbench.results.protocol import network_of
from oodbench.results.recipes import Damaged

Record = dict[str, Any]


def last_attempt(records: list[Record], path: Path) -> list[Record]:
    """DomainBed appends when a run is started again in its folder."""
    restarts = [at for at in range(1, len(records)) if records[at]["step"] <= records[at - 1]["step"]]
    if restarts and any(records[at][key] != records[0][key] for at in restarts for key in ("args", "hparams")):
        raise Damaged(f"{path} holds records of different runs")
    return records[restarts[-1] :] if restarts else records


def protocol_of(record: Record) -> dict[str, Any]:
    args, hparams = record["args"], record["hparams"]
    network = network_of(hparams)
    # Before these switches existed, BatchNorm was always frozen and the weights were torchvision's.
    network.setdefault("freeze_bn", True)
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
