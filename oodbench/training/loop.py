"""The one training loop."""

import logging
import re
import time
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from oodbench.algorithms import assembly
from oodbench.algorithms.base import parameters_of
from oodbench.algorithms.state import named_parameters, optimizers_of
from oodbench.compute.snapshots import Snapshots, seed_everything
from oodbench.core import layout, progress
from oodbench.core.files import write_text
from oodbench.datasets.trial import TrialData
from oodbench.results.records import Checkpoint
from oodbench.results.scores import value_of
from oodbench.training.evaluation import Diverged, Evaluator
from oodbench.training.features import feature_cache
from oodbench.training.history import History
from oodbench.training.logs import Means
from oodbench.training.models import Blueprint, initial_seed
from oodbench.training.runner import Runner
from oodbench.training.sampling import TrainingBatches
from oodbench.training.spec import MANY_DOMAINS, SWAD_SUFFIX, TrainSpec, domains_per_step, needed_views
from oodbench.training.swad import Swad, refresh_batch_norm
from oodbench.training.tracking import TrackedRun, Tracking

_BATCH_NORM_BATCHES = 100
log = logging.getLogger(__name__)


def train(
    spec: TrainSpec,
    data: TrialData,
    run: TrackedRun,
    snapshots: Snapshots,
    trackers: Sequence[str] = (),
    until: int | None = None,
) -> None:
    """Train to the end, from the last snapshot if there is one. A run that diverges keeps its earlier records.

    With `until`, it pauses after that step and leaves a snapshot, from which a later call goes on exactly.
    """
    state = snapshots.load()
    if state and until is not None and state["step"] > until and (run.folder / layout.RESULTS).exists():
        return
    trainer = _Trainer(spec, data, run, Tracking(trackers, run))
    (run.folder / layout.DIVERGED).unlink(missing_ok=True)
    if state and not trainer.resume(state):
        log.warning("Starting again, because the earlier steps did not keep all that the sweep now asks for")
        snapshots.discard()
    try:
        with trainer.tracking.started(trainer.algorithm.step):
            trainer.run(snapshots, until)
    except Diverged as error:
        message = f"diverged by step {trainer.algorithm.step - 1}: {error}"
        log.warning("The run %s", message)
        trainer.history.write()
        write_text(run.folder / layout.DIVERGED, message + "\n")
    trainer.history.prune(spare=set())


class _Trainer:
    def __init__(self, spec: TrainSpec, data: TrialData, run: TrackedRun, tracking: Tracking) -> None:
        self.spec, self.tracking = spec, tracking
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
        self.hardware = blueprint.hardware()
        if cache := feature_cache(blueprint, data):
            cache.fill(needed_views(spec.hparams, len(data.contents.domains), spec.train_envs))
        self.batches = TrainingBatches(data, spec, self.hardware.device, cache)
        seed_everything(initial_seed(spec), "initialisation")
        self.algorithm = blueprint.build(self.steps, self.batches.n_unlabeled_domains, Path(dataset.ref.cache_dir))
        self.runner = Runner(self.algorithm, on_embeddings=cache is not None)
        self.evaluator = Evaluator(self.runner, data, spec, cache)
        self.history = History(run.folder, run.id, spec, blueprint, self.algorithm)
        self.means = Means()
        self._spent_hooks: list[RemovableHandle] = []
        self.swad = None
        if spec.algorithm.endswith(SWAD_SUFFIX):
            self.swad = Swad([parameter.detach() for parameter in self.algorithm.modules().parameters()], spec.hparams)

    def run(self, snapshots: Snapshots, until: int | None) -> None:
        first = self.algorithm.step
        idle = self._idle_optimizers()
        batches = self.batches.over(range(first, self.steps))
        started = time.perf_counter()
        for step in progress.count(self.spec.algorithm, self.steps, first):
            seed_everything(self.spec.seed, step)
            logs = self.runner.step(next(batches))
            while self._spent_hooks:  # A hook slows its optimiser, and cannot remove itself.
                self._spent_hooks.pop().remove()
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
            if until is not None and step >= until:
                self.history.write()
                snapshots.save(self.state_dict())
                return
            if snapshots.offer(self.state_dict):
                self.history.mark_snapshot()
            started = time.perf_counter()
        if first == 0 and self.algorithm.trains:
            self._report_untrained(idle)
        if self.swad:
            first_averaged, last_averaged = self.swad.adopt_average()
            refresh_batch_norm(self.algorithm, self.batches.over(range(_BATCH_NORM_BATCHES)))
            self._record(self.steps - 1, swad_first_step=first_averaged, swad_last_step=last_averaged)
        self.history.write()

    def _idle_optimizers(self) -> dict[Optimizer, RemovableHandle]:
        """Each optimiser leaves it at its first step."""
        idle: dict[Optimizer, RemovableHandle] = {}

        def note_step(optimizer: Optimizer, *_: Any) -> None:
            if optimizer in idle:
                self._spent_hooks.append(idle.pop(optimizer))

        for optimizer in optimizers_of(self.algorithm).values():
            idle[optimizer] = optimizer.register_step_post_hook(note_step)
        return idle

    def _report_untrained(self, idle: Container[Optimizer]) -> None:
        optimizers = optimizers_of(self.algorithm).values()
        trained = {p for optimizer in optimizers if optimizer not in idle for p in parameters_of(optimizer)}
        parameters = named_parameters(self.algorithm).items()
        if names := [name for name, parameter in parameters if parameter.requires_grad and parameter not in trained]:
            log.warning("No optimiser took a step for the parameters of %s", assembly.owners(names))

    def _checkpoint(self, step: int) -> None:
        assembly.check_thawed(self.algorithm)
        self.algorithm.state_dict()  # Refuses what a resume would lose, without waiting for a snapshot.
        if self.swad:
            self.swad.end_segment(self.evaluator.validation_loss())
        elif step >= self.spec.protocol.first_checkpoint or step == self.steps - 1:
            self._record(step)

    def _record(self, step: int, **extras: int) -> None:
        logged = self.means.take()
        evaluation = self.evaluator.evaluate()
        share_of_steps = domains_per_step(self.spec.hparams, len(self.spec.train_envs)) / len(self.spec.train_envs)
        epoch = step * self.spec.hparams["batch_size"] * share_of_steps / self.batches.smallest_domain
        record = {**logged, **evaluation.figures, **extras, "step": step, "epoch": epoch}
        self.history.add(record, evaluation)
        summary = self._summary(Checkpoint(step, record))
        self.tracking.add(step, summary)
        shown = {key: value for key, value in summary.items() if isinstance(value, float) and key != "variation_delta"}
        log.info("step %d  %s", step, "  ".join(f"{key} {value:.4g}" for key, value in shown.items()))

    def _summary(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The record for people: with the figures that rules select by, and without hundreds of domains' own."""
        spec, summary = self.spec, dict(checkpoint.values)
        if len(spec.protocol.domains) > MANY_DOMAINS:
            summary = {key: value for key, value in summary.items() if not re.fullmatch(r"env\d+_(in|out)_acc", key)}
        for rule, envs in (("validation", spec.train_envs), ("validation_domain", spec.protocol.validating_envs)):
            if envs:
                summary[f"{rule}/{spec.metric}"] = value_of(
                    spec.metric, checkpoint, envs, "out", self.history.predictions
                )
        return summary

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.algorithm.step,
            "algorithm": self.algorithm.state_dict(),
            "history": self.history.state_dict(),
            "means": self.means.state_dict(),
            "swad": self.swad and self.swad.state,
        }

    def resume(self, state: dict[str, Any]) -> bool:
        if not self.history.resume(state["history"]):
            return False
        self.algorithm.load_state_dict(state["algorithm"])
        self.means.sums = state["means"]
        if self.swad:
            self.swad.restore(state["swad"])
        return True
