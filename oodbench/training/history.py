"""A run's records, per-feature measures and checkpoints on disk."""

import importlib.metadata
import json
import math
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import oodbench
from oodbench.algorithms import Algorithm
from oodbench.compute.tensor_files import save_tensors
from oodbench.core import layout
from oodbench.core.files import write_text
from oodbench.results.recipes import Row
from oodbench.results.records import Checkpoint
from oodbench.training.models import Blueprint, save_model
from oodbench.training.spec import TrainSpec


class History:
    def __init__(self, folder: Path, run_id: str, spec: TrainSpec, blueprint: Blueprint, algorithm: Algorithm) -> None:
        self._folder, self._spec, self._blueprint, self._algorithm = folder, spec, blueprint, algorithm
        self._header = _header(run_id, spec, blueprint, algorithm)
        self._rows = Row.read_all(folder, {}) if folder.is_dir() else []
        self.records: list[dict[str, Any]] = []
        self._per_feature: dict[str, Tensor] = {}
        self._needed_on_resume: set[int] = set()

    def add(self, record: dict[str, Any], per_feature: Tensor | None) -> None:
        self.records.append(record)
        if per_feature is not None:
            self._per_feature[str(record["step"])] = per_feature
        if record["step"] in self._wanted():
            save_model(layout.checkpoint(self._folder, record["step"]), self._blueprint, self._algorithm)
        self.write()

    def write(self) -> None:
        if self._per_feature:
            save_tensors(self._folder / layout.FEATURES, self._per_feature)
        self._header["environment"]["compiled"] = self._algorithm.featurizer.compiled  # A hook turns it off.
        lines = [{**_finite(record), **self._header} for record in self.records]
        if lines and self._rows:
            # A copy of this file alone then still says which runs it may compete with.
            lines[0]["row"] = self._rows[0].model_dump()
        write_text(self._folder / layout.RESULTS, "".join(json.dumps(line) + "\n" for line in lines))
        self.prune(self._needed_on_resume)

    def prune(self, spare: set[int]) -> None:
        kept = {layout.checkpoint(self._folder, step) for step in self._wanted() | spare}
        for path in set(self._folder.glob("step*.safetensors")) - kept:
            path.unlink()

    def state_dict(self) -> dict[str, Any]:
        return {"records": self.records, "per_feature": self._per_feature}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.records, self._per_feature = state["records"], state["per_feature"]
        self.mark_snapshot()

    def mark_snapshot(self) -> None:
        """A GPU may not repeat the steps after a snapshot exactly, so what it could select must stay."""
        self._needed_on_resume = self._wanted()

    def _wanted(self) -> set[int]:
        return self._spec.kept_steps([Checkpoint(record["step"], record) for record in self.records])


def _finite(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }


def _header(run_id: str, spec: TrainSpec, blueprint: Blueprint, algorithm: Algorithm) -> dict[str, Any]:
    hardware = blueprint.hardware()
    run_keys = {"algorithm", "hparams_seed", "trial_seed", "seed", "train_envs", "test_envs", "auxiliary"}
    protocol_keys = {"dataset", "steps", "checkpoint_freq", "holdout_fraction"}
    packages = {name: importlib.metadata.version(name) for name in ("torch", "timm", "numpy", "pillow")}
    return {
        "format_version": layout.FORMAT_VERSION,
        "run_id": run_id,
        "args": {**spec.model_dump(include=run_keys), **spec.protocol.model_dump(include=protocol_keys)},
        "hparams": spec.hparams,
        "protocol": spec.protocol.model_dump(),
        "environment": {
            "initial_weights": algorithm.featurizer.weights_identity(),
            "precision": hardware.precision,
            "device": torch.cuda.get_device_name() if hardware.device.type == "cuda" else "cpu",
            "compiled": algorithm.featurizer.compiled,
            "threads": torch.get_num_threads(),
            "versions": {"oodbench": oodbench.__version__, "python": platform.python_version(), **packages},
        },
    }
