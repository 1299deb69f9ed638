"""Reading training runs, ours and DomainBed's."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.results.protocol import NETWORK_HPARAMS, Protocol

Record = dict[str, Any]
_HEADER_KEYS = ("args", "hparams", "protocol", "environment")


class Damaged(UserError):
    """A record that cannot be read."""


class Slot(NamedTuple):
    """Where a result belongs in the tables."""

    protocol: str
    algorithm: str
    train_envs: tuple[int, ...]
    test_envs: tuple[int, ...]
    trial_seed: int


@dataclass(frozen=True, eq=False)
class Run:
    id: str
    folder: Path
    slot: Slot
    protocol: Protocol
    hparams_seed: int
    hparams: dict[str, Any]
    auxiliary: bool
    """Trained only so that the leave-one-out rule can score another run."""
    precision: str
    diverged: bool
    cut_short: bool
    """Its last line is half written."""
    checkpoints: list[Record]

    @cached_property
    def hparams_text(self) -> str:
        return str(sorted(self.hparams.items()))


def read_run(folder: Path) -> Run:
    path = folder / layout.RESULTS
    try:
        *lines, last_line = path.read_bytes().strip().splitlines()
        records = [from_json(line) for line in lines]
        try:
            records.append(from_json(last_line))
        except ValueError:
            if not records:
                raise
        first = records[0]
        check_version(first, path)
        args = first["args"]
        key, protocol = parse_protocol(first.get("protocol") or _domainbed_protocol(first))
        test_envs = tuple(sorted(args["test_envs"]))
        train_envs = args.get("train_envs") or [env for env in range(len(protocol.domains)) if env not in test_envs]
        return Run(
            id=first.get("run_id", folder.name),
            folder=folder,
            slot=Slot(key, args["algorithm"], tuple(train_envs), test_envs, args["trial_seed"]),
            protocol=protocol,
            hparams_seed=args["hparams_seed"],
            hparams=first["hparams"],
            auxiliary=args.get("auxiliary", len(test_envs) == 2),
            precision=first.get("environment", {}).get("precision", "fp32"),
            diverged=(folder / layout.DIVERGED).exists(),
            cut_short=len(records) == len(lines),
            checkpoints=_last_attempt(records, path),
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged ({error})") from None


def check_version(record: Record, path: Path) -> None:
    if record.get("format_version", 0) > layout.FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format_version']}; upgrade oodbench to read it")


def parse_protocol(values: dict[str, Any]) -> tuple[str, Protocol]:
    """The protocol, and a key that is equal exactly when protocols are."""
    return _parse_protocol(to_json(values))


@cache
def _parse_protocol(text: bytes) -> tuple[str, Protocol]:
    protocol = Protocol.model_validate_json(text)
    return protocol.key, protocol


def _last_attempt(records: list[Record], path: Path) -> list[Record]:
    """DomainBed appends when a run is started again in its folder. Also drops the repeated header."""
    restarts = [at for at in range(1, len(records)) if records[at]["step"] <= records[at - 1]["step"]]
    if restarts and any(records[at][key] != records[0][key] for at in restarts for key in ("args", "hparams")):
        raise Damaged(f"{path} holds records of different runs")
    kept = records[restarts[-1] :] if restarts else records
    return [{key: value for key, value in record.items() if key not in _HEADER_KEYS} for record in kept]


def _domainbed_protocol(record: Record) -> dict[str, Any]:
    args, hparams = record["args"], record["hparams"]
    network = {name: hparams[name] for name in NETWORK_HPARAMS if name in hparams}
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
        "domains": _domainbed_domains(args["dataset"], n_domains),
        "network": network,
        "steps": args.get("steps"),
        "checkpoint_freq": args.get("checkpoint_freq"),
        "holdout_fraction": args.get("holdout_fraction", 0.2),
        "harness": "DomainBed",
    }


@cache
def _domainbed_domains(dataset: str, n_domains: int) -> list[str]:
    """Its records number the domains without naming them."""
    from oodbench.datasets import DATASETS, DatasetRef

    names = DATASETS[dataset](DatasetRef(name=dataset, cache_dir="")).domain_names if dataset in DATASETS else ()
    return list(names) if len(names) == n_domains else [f"env{env}" for env in range(n_domains)]
