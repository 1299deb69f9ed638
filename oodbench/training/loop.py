"""The one training loop."""

import logging
import time
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from oodbench.algorithms import assembly
from oodbench.algorithms.base import parameters_of
from oodbench.algorithms.state import named_parameters, optimizers_of
from oodbench.compute.snapshots import Snapshots, seed_everything
from oodbench.core import layout, progress
from oodbench.core.files import write_text
from oodbench.datasets.trial import TrialData
from oodbench.training.batches import TrainingBatches
from oodbench.training.evaluation import Diverged, evaluate, validate
from oodbench.training.history import History
from oodbench.training.logs import Means
from oodbench.training.models import Blueprint
from oodbench.training.runner import Runner
from oodbench.training.spec import SWAD_SUFFIX, TrainSpec
from oodbench.training.swad import Swad, refresh_batch_norm

_BATCH_NORM_BATCHES = 100
log = logging.getLogger(__name__)


def train(spec: TrainSpec, data: TrialData, folder: Path, run_id: str, snapshots: Snapshots) -> None:
    """Train to the end, from the last snapshot if there is one. A run that diverges keeps its earlier records."""
    trainer = _Trainer(spec, data, folder, run_id)
    (folder / layout.DIVERGED).unlink(missing_ok=True)
    if state := snapshots.load():
        trainer.load_state_dict(state)
    try:
        trainer.run(snapshots)
    except Diverged as error:
        message = f"diverged by step {trainer.algorithm.step - 1}: {error}"
        log.warning("The run %s", message)
        trainer.history.write()
        write_text(folder / layout.DIVERGED, message + "\n")
    trainer.history.prune(spare=set())


class _Trainer:
    def __init__(self, spec: TrainSpec, data: TrialData, folder: Path, run_id: str) -> None:
        self.spec, self.data = spec, data
        assert spec.protocol.steps and spec.protocol.checkpoint_freq
        self.steps, self.checkpoint_freq = spec.protocol.steps, spec.protocol.checkpoint_freq
        dataset = data.dataset
        blueprint = Blueprint(
            algorithm=spec.algorithm,
            hparams=spec.hparams,
            classes=data.contents.classes,
            n_domains=len(spec.train_envs),
            channels=dataset.channels,
            image_size=dataset.image_size,
            precision=spec.protocol.precision,
        )
        seed_everything(spec.seed, "initialisation")
        self.algorithm, self.hardware = blueprint.build(), blueprint.hardware()
        self.runner = Runner(self.algorithm)
        self.batches = TrainingBatches(data, spec.train_envs, spec.hparams, spec.seed, self.algorithm.task.device)
        self.history = History(folder, run_id, spec, blueprint, self.algorithm)
        self.means = Means()
        self.swad = None
        if spec.algorithm.endswith(SWAD_SUFFIX):
            self.swad = Swad([parameter.detach() for parameter in self.algorithm.modules().parameters()], spec.hparams)

    def run(self, snapshots: Snapshots) -> None:
        first = self.algorithm.step
        idle = self._idle_optimizers()
        batches = self.batches.over(range(first, self.steps))
        started = time.perf_counter()
        for step in progress.count(self.spec.algorithm, self.steps, first):
            seed_everything(self.spec.seed, step)
            logs = self.runner.step(next(batches))
            is_checkpoint = step % self.checkpoint_freq == 0 or step == self.steps - 1
            if is_checkpoint:
                self.hardware.synchronize()  # The mean step time covers what a GPU still has queued.
            self.means.add(logs, time.perf_counter() - started)
            if self.swad:
                self.swad.add_step(step)
            if is_checkpoint:
                self._checkpoint(step)
            if step == self.steps - 1 or (self.swad and self.swad.state["over"]):
                break
            if snapshots.offer(self.state_dict):
                self.history.mark_snapshot()
            started = time.perf_counter()
        if first == 0:
            self._report_untrained(idle)
        if self.swad:
            first_averaged, last_averaged = self.swad.adopt_average()
            refresh_batch_norm(self.algorithm, self.batches.over(range(_BATCH_NORM_BATCHES)))
            self._record(self.steps - 1, swad_first_step=first_averaged, swad_last_step=last_averaged)

    def _idle_optimizers(self) -> set[Optimizer]:
        """A set that each optimiser leaves at its first step."""
        idle = set(optimizers_of(self.algorithm).values())
        for optimizer in idle:
            optimizer.register_step_post_hook(lambda stepped, *_: idle.discard(stepped))
        return idle

    def _report_untrained(self, idle: set[Optimizer]) -> None:
        optimizers = optimizers_of(self.algorithm).values()
        trained = {p for optimizer in optimizers if optimizer not in idle for p in parameters_of(optimizer)}
        parameters = named_parameters(self.algorithm).items()
        if names := [name for name, parameter in parameters if parameter.requires_grad and parameter not in trained]:
            log.warning("No optimiser took a step for the parameters of %s", assembly.owners(names))

    def _checkpoint(self, step: int) -> None:
        assembly.check_thawed(self.algorithm)
        self.algorithm.state_dict()  # Refuses what a resume would lose, without waiting for a snapshot.
        if self.swad:
            losses = [split.loss for split in validate(self.runner, self.data, self.spec)]
            self.swad.end_segment(sum(losses) / len(losses))
        elif step >= self.spec.protocol.first_checkpoint or step == self.steps - 1:
            self._record(step)

    def _record(self, step: int, **extras: int) -> None:
        logged = self.means.take()
        figures, per_feature = evaluate(self.runner, self.data, self.spec)
        smallest = min(len(self.data.split(env).inside) for env in self.spec.train_envs)
        epoch = step * self.spec.hparams["batch_size"] / smallest
        record = {**logged, **figures, **extras, "step": step, "epoch": epoch}
        self.history.add(record, per_feature)
        shown = {key: value for key, value in record.items() if isinstance(value, float) and key != "variation_delta"}
        log.info("step %d  %s", step, "  ".join(f"{key} {value:.4g}" for key, value in shown.items()))

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.algorithm.step,
            "algorithm": self.algorithm.state_dict(),
            "history": self.history.state_dict(),
            "means": self.means.sums,
            "swad": self.swad and self.swad.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.algorithm.load_state_dict(state["algorithm"])
        self.history.load_state_dict(state["history"])
        self.means.sums = state["means"]
        if self.swad:
            self.swad.restore(state["swad"])
