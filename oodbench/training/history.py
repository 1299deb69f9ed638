"""A run's records, predictions, per-feature measures and checkpoints on disk."""

import importlib.metadata
import json
import math
import platform
import time
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import oodbench
from oodbench.algorithms import Algorithm
from oodbench.compute.tensor_files import save_tensors
from oodbench.core import layout
from oodbench.core.files import write_text
from oodbench.results.predictions import PredictionSet
from oodbench.results.recipes import Row
from oodbench.results.records import Checkpoint
from oodbench.training.evaluation import Evaluation
from oodbench.training.models import Blueprint, save_model
from oodbench.training.spec import TrainSpec

_SECONDS_BETWEEN_WRITES = 10


class History:
    def __init__(self, folder: Path, run_id: str, spec: TrainSpec, blueprint: Blueprint, algorithm: Algorithm) -> None:
        self._folder, self._spec, self._blueprint, self._algorithm = folder, spec, blueprint, algorithm
        self._header = _header(run_id, spec, blueprint, algorithm)
        self._rows = Row.read_all(folder, {}) if folder.is_dir() else []
        self.records: list[dict[str, Any]] = []
        self.predictions: PredictionSet | None = PredictionSet()
        """None after resuming a snapshot of format 1, which lacks those of its earlier checkpoints."""
        self._per_feature: dict[str, Tensor] = {}
        self._wanted: set[int] = set()
        self._needed_on_resume: set[int] = set()
        self._next_write = 0.0

    def add(self, record: dict[str, Any], evaluation: Evaluation) -> None:
        step = record["step"]
        self.records.append(record)
        if evaluation.per_feature is not None:
            self._per_feature[str(step)] = evaluation.per_feature
        if self.predictions is not None:
            for split, predictions in evaluation.predictions.items():
                self.predictions.add(split, step, predictions)
        # A checkpoint that has been outdone never becomes selectable again.
        rivals = [Checkpoint(own["step"], own) for own in self.records if own["step"] in {step, *self._wanted}]
        self._wanted = self._spec.kept_steps(rivals, self.predictions)
        if step in self._wanted:
            save_model(layout.checkpoint(self._folder, step), self._blueprint, self._algorithm)
        if time.monotonic() >= self._next_write:  # Else a tiny run would spend its time waiting for the disk.
            self._write_records()
        self.prune(self._needed_on_resume)

    def write(self) -> None:
        self._write_records()
        if self.predictions is not None and self.records:
            self.predictions.write(self._folder)

    def _write_records(self) -> None:
        if self._per_feature:
            save_tensors(self._folder / layout.FEATURES, self._per_feature)
        self._header["environment"]["compiled"] = self._algorithm.featurizer.compiled  # A hook turns it off.
        lines = [{**_finite(record), **self._header} for record in self.records]
        if lines and self._rows:
            # A copy of this file alone then still says which runs it may compete with.
            lines[0]["row"] = self._rows[0].model_dump()
        write_text(self._folder / layout.RESULTS, "".join(json.dumps(line) + "\n" for line in lines))
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES

    def prune(self, spare: set[int]) -> None:
        kept = {layout.checkpoint(self._folder, step) for step in self._wanted | spare}
        for path in set(self._folder.glob("step*.safetensors")) - kept:
            path.unlink()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"records": self.records, "per_feature": self._per_feature}
        if self.predictions is not None:
            state["predictions"] = {name: torch.tensor(array) for name, array in self.predictions.arrays().items()}
        return state

    def resume(self, state: dict[str, Any]) -> bool:
        """False, with nothing loaded, if the sweep now asks for something that the earlier steps did not keep."""
        predictions = None
        if "predictions" in state or not state["records"]:
            arrays = {name: tensor.numpy() for name, tensor in state.get("predictions", {}).items()}
            predictions = PredictionSet.from_arrays(arrays)
        elif self._spec.metric != "accuracy":
            return False
        wanted = self._spec.kept_steps([Checkpoint(own["step"], own) for own in state["records"]], predictions)
        if not all(layout.checkpoint(self._folder, step).exists() for step in wanted):
            return False
        self.records, self._per_feature = state["records"], state["per_feature"]
        self.predictions, self._wanted = predictions, wanted
        self.mark_snapshot()
        return True

    def mark_snapshot(self) -> None:
        """A GPU may not repeat the steps after a snapshot exactly, so what it could select must stay."""
        self._needed_on_resume = self._wanted


def _finite(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }


def _header(run_id: str, spec: TrainSpec, blueprint: Blueprint, algorithm: Algorithm) -> dict[str, Any]:
    hardware = blueprint.hardware()
    run_keys = {"algorithm", "hparams_seed", "trial_seed", "seed", "train_envs", "test_envs", "auxiliary"}
    protocol_keys = {"dataset", "steps", "checkpoint_freq", "holdout_fraction"}
    return {
        "format_version": layout.FORMAT_VERSION,
        "run_id": run_id,
        "args": {**spec.model_dump(include=run_keys), **spec.protocol.model_dump(include=protocol_keys)},
        "hparams": spec.hparams,
        "protocol": spec.protocol.model_dump(),
        "environment": {
            "initial_weights": algorithm.featurizer.weights_identity(),
            "precision": hardware.precision,
            "device": torch.cuda.get_device_name() if hardware.device.type == "cuda" else hardware.device.type,
            "compiled": algorithm.featurizer.compiled,
            "threads": torch.get_num_threads(),
            "versions": _versions(),
        },
    }


@cache
def _versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("torch", "timm", "numpy", "pillow")}
    return {"oodbench": oodbench.__version__, "python": platform.python_version(), **packages}
