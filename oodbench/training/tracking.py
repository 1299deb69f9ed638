"""Sending a run's records to TensorBoard or Weights & Biases as it trains. No result depends on them."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

_WANDB_SECONDS_TO_START = 30
log = logging.getLogger(__name__)


class TrackedRun(NamedTuple):
    id: str
    label: str
    sweep: str
    folder: Path
    config: dict[str, Any]


class _Tracker(Protocol):
    def __init__(self, run: TrackedRun, first_step: int) -> None: ...
    def add(self, step: int, figures: dict[str, float]) -> None: ...
    def close(self, failed: bool) -> None: ...


class _TensorBoard:
    def __init__(self, run: TrackedRun, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what a killed attempt logged after its last snapshot.
        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=first_step)
        self._writer.add_text("run", run.label, first_step)

    def add(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, run: TrackedRun, first_step: int) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "oodbench"),
            group=os.environ.get("WANDB_RUN_GROUP", run.sweep),
            id=run.id,
            name=run.label,
            dir=run.folder,
            config=run.config,
            resume="allow",
            # A plug-in may have a run of its own, and the job's log already holds the output.
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, init_timeout=_WANDB_SECONDS_TO_START),
        )

    def add(self, step: int, figures: dict[str, float]) -> None:
        self._run.log(figures, step=step, commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


_TRACKERS: dict[str, type[_Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


class Tracking:
    """A tracker that raises is dropped with a warning, and the run goes on."""

    def __init__(self, names: Sequence[str], run: TrackedRun) -> None:
        self._names, self._run = list(dict.fromkeys(names)), run
        self._live: dict[str, _Tracker] = {}

    @contextmanager
    def started(self, first_step: int) -> Iterator[None]:
        for name in self._names:
            with self._guarded(name):
                self._live[name] = _TRACKERS[name](self._run, first_step)
        failed = True
        try:
            yield
            failed = False
        finally:
            for name, tracker in self._live.items():
                with self._guarded(name):
                    tracker.close(failed)

    def add(self, step: int, record: dict[str, Any]) -> None:
        numbers = {key: value for key, value in record.items() if value is not None and key != "step"}
        figures = {key: value for key, value in numbers.items() if math.isfinite(value)}
        for name in [name for name in self._live if name in self._names]:
            with self._guarded(name):
                self._live[name].add(step, figures)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("Going on without %s: %s: %s", name, type(error).__name__, error)
            self._names = [other for other in self._names if other != name]
