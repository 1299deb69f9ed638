"""One classifier's logits for a block of images and their transfers, as DSI jobs store them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.core.errors import UserError
from oodbench.dsi.gate import Errors, is_atypical
from oodbench.dsi.settings import Cascade

BLOCK_SIZE = 256
"""A multiple of the evaluation batch, so that the untouched images are batched as they were in training."""


@dataclass
class LogitBlock:
    part_size: int
    """The images in all blocks of this part together."""
    indices: Tensor
    """Each image's number in its domain."""
    labels: Tensor
    original: Tensor
    transferred: dict[float, Tensor] = field(default_factory=dict)
    """By start time: [image, source, class], NaN where no setting needed the transfer."""
    errors: dict[float, Tensor] = field(default_factory=dict)
    """By start time: each image's reconstruction error, where a setting has that gate."""
    schedule_steps: list[int] = field(default_factory=list)
    """Of each source model, which caps its calls. Empty for `exact`, and in format 1."""

    def stored(self, start_time: float, source: int, rows: Tensor) -> Tensor:
        if start_time in self.transferred and not (logits := self.transferred[start_time][rows, source]).isnan().any():
            return logits
        raise UserError(
            f"this setting needs transfers at {start_time} that were not made; launch with exhaustive = true"
        )

    def atypical(self, setting: Cascade, sources: Sequence[str], calibration: Callable[[], Errors]) -> Tensor | None:
        """The reconstruction gate's verdicts, or None if the setting has no use for them."""
        if (time := setting.gate_time(sources)) is None:
            return None
        if time not in self.errors:
            raise UserError(
                f"this setting needs reconstructions at {time} that were not made; "
                "launch with gate = 'reconstruction' and that first start time"
            )
        return is_atypical(self.errors[time], calibration()[time], setting.gate_quantile)

    def save(self, path: Path) -> None:
        save_tree(path, vars(self))

    @classmethod
    def load(cls, path: Path) -> LogitBlock:
        return cls(**load_tree(path))
