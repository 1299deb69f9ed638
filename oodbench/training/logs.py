"""What an algorithm logs at each step, as the means that a record holds."""

import re

import numpy as np
import torch
from torch import Tensor

from oodbench.core.errors import UserError
from oodbench.training.evaluation import Diverged

_MAX_ELEMENTS = 1000
_RECORD_KEYS = re.compile(
    r"step|epoch|step_time|env\d+_(in|out)_acc|variation|variation_delta|variation_corrected|informative_features|swad_(first|last)_step"
    r"|format_version|run_id|args|hparams|protocol|environment|row"
)


class Means:
    """Running means of logged values, summed on the device so that no step waits for it."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[Tensor, int]] = {}
        self._step_times: list[float] = []

    def add(self, logs: dict[str, Tensor], step_time: float) -> None:
        for name, value in logs.items():
            if name not in self.sums:
                self._check_new(name, value)
            self._add(name, value)
        self._step_times.append(step_time)

    def state_dict(self) -> dict[str, tuple[Tensor, int]]:
        """The sums, brought up to date."""
        if self._step_times:
            self._add("step_time", torch.tensor(sum(self._step_times)), len(self._step_times))
            self._step_times = []
        return self.sums

    def take(self) -> dict[str, float]:
        sums, self.sums = self.state_dict(), {}
        if broken := [name for name, (total, _) in sums.items() if not total.isfinite().all()]:
            raise Diverged(f"its {broken[0]} is not finite")
        return {
            key: element / count
            for name, (total, count) in sums.items()
            for key, element in zip(_keys(name, total), total.flatten().tolist(), strict=True)
        }

    def _add(self, name: str, value: Tensor, steps: int = 1) -> None:
        if value.dtype != torch.float32:  # A sum in bf16 soon stops growing, and one in a small integer overflows.
            value = value.float() if value.is_mps else value.double()
        total, count = self.sums.get(name) or (torch.zeros_like(value), 0)
        if value.shape != total.shape and not value.numel() == total.numel() == 1:
            raise UserError(f"the logged {name} changed shape from {list(total.shape)} to {list(value.shape)}")
        self.sums[name] = (value + total.to(value.device), count + steps)

    def _check_new(self, name: str, value: Tensor) -> None:
        if value.numel() > _MAX_ELEMENTS:
            raise UserError(f"the logged {name} has {value.numel()} elements; log {_MAX_ELEMENTS} at most")
        taken = {key for other, (total, _) in self.sums.items() for key in _keys(other, total)}
        for key in _keys(name, value):
            if key in taken or _RECORD_KEYS.fullmatch(key):
                raise UserError(f"the logged {name} would collide with the records' {key}; give it another name")


def _keys(name: str, value: Tensor) -> list[str]:
    """One for each element, as in `risks_0` and `risks_1`."""
    if value.numel() == 1:
        return [name]
    return ["_".join(map(str, (name, *index))) for index in np.ndindex(*value.shape)]
