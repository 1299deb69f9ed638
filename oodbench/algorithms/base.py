"""What every algorithm shares: its networks, its optimiser, the update step and its saved state."""

import copy
import inspect
from annotationlib import Format
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from oodbench.algorithms import assembly, compatibility, optimisation, state
from oodbench.algorithms.inputs import Batch, Task
from oodbench.core.deferred import F, nn, torch
from oodbench.core.errors import UserError
from oodbench.core.registry import Registry
from oodbench.datasets import Dataset
from oodbench.datasets.shared_hparams import TUNING_RATES
from oodbench.hparams import Hparams, Space
from oodbench.networks import heads

if TYPE_CHECKING:
    from oodbench.networks.featurizer import Featurizer

type Logs = dict[str, torch.Tensor]
type Objective = tuple[torch.Tensor, Logs]


class Algorithm:
    """Most algorithms write `objective` and nothing else.

    What `build` assigns to attributes is moved to the device, saved and restored. docs/extending.md has the rules.
    """

    revision: ClassVar[int] = 1
    """Part of every run's id. Raise it when the algorithm's results change, so that its runs are redone.

    A subclass runs its parents' code, so their raises are added to its own."""
    _raises: ClassVar[int] = revision - 1
    _DELAYS: ClassVar[tuple[str, ...]] = ("anneal_iters", "burnin_iters")
    space: ClassVar[Space] = {}
    """The algorithm's own hyperparameters."""
    min_domains: ClassVar[int] = 1
    min_batch_size: ClassVar[int] = 1
    linear_head_only: ClassVar[bool] = False
    tolerates_bf16: ClassVar[bool] = True
    replayable: ClassVar[bool] = False
    """A promise that Python does the same at every step of a `phase`, so that a GPU can replay the step."""
    uses_unlabeled: ClassVar[bool] = False
    """Whether its step reads `batch.unlabeled`. As with `replayable`, a subclass has to say so again."""
    trains: ClassVar[bool] = True
    """If not, it has one draw, one step and one record."""
    acts_on: ClassVar[str | None] = None
    """Where it departs from ERM: "logits", "features", "maps" or "images". If None, planning tries it out."""
    refuses: ClassVar[dict[str, str]] = {}
    """The shared hyperparameters that must keep their defaults, each with the reason."""
    pinned: ClassVar[Hparams] = {}
    """Shared hyperparameters that define it, whatever the sweep gives the others."""
    extra_channels: ClassVar[int] = 0
    """How many it adds to an image."""
    n_backbones: ClassVar[int] = 1
    """How many a checkpoint holds, for the estimate of disk space."""

    def __init_subclass__(cls) -> None:
        # A parent cannot make that promise for code that it has not seen.
        cls.replayable = vars(cls).get("replayable", False)
        cls.uses_unlabeled = vars(cls).get("uses_unlabeled", False)
        if compatibility.is_plug_in(cls) and "acts_on" not in vars(cls) and cls.acts_on == "logits":
            cls.acts_on = None  # It may add a penalty on the features.
        cls._raises = vars(cls).get("revision", 1) - 1
        cls.revision = 1 + sum(vars(ancestor).get("_raises", 0) for ancestor in cls.__mro__)

    def __init__(self, task: Task, hparams: Hparams) -> None:
        self.task = task
        self.hparams = hparams
        self._steps_taken, self._step_is_hidden = 0, False
        self.switches: set[int] = set()
        """The steps at which an annealed weight changes."""
        self._default_optimizer: torch.optim.Optimizer | None = None
        self.featurizer = self.make_featurizer()
        self.n_features = self.featurizer.n_outputs
        self.classifier = self.make_classifier()
        if task.zero_shot_head:
            assembly.start_from(self, task.zero_shot_head())
        self.build()
        if hparams.get("tuning") == "adapter" and hparams["head_init"] == "zero_shot":
            self.classifier.requires_grad_(False)  # As in CLIP-Adapter, the text vectors stay.
        assembly.check_names(self)
        assembly.check_default_optimizer(self)
        assembly.move_to_device(self)
        self.optimizer = self.optimizer  # Makes the default one, unless build() assigned or read it.
        assembly.check_built(self)
        optimisation.steer(self)
        if not optimisation.allows_replay(self):
            vars(self)["replayable"] = False
        self._has_several_optimizers = len(state.optimizers_of(self)) > 1
        self._frozen_in_build = {name for name, p in state.named_parameters(self).items() if not p.requires_grad}
        self._built = state.contents(self)
        """The objects that a new instance has, which are those that a resumed run can fill."""

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """The main optimiser. By default it takes the parameters that no other one holds."""
        left: list[Any] = list(assembly.unowned_parameters(self).values())
        # Torch accepts an empty group, but no empty list.
        self._default_optimizer = self.make_optimizer(left or [{"params": []}])
        return self._default_optimizer

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        if self._step_is_hidden:
            raise UserError(
                f"{type(self).__name__} is replayable, and a replay would freeze self.step. Use self.annealed() or "
                "self.phase(), return what depends on the step from draw(), or set replayable = False"
            )
        return self._steps_taken

    @step.setter
    def step(self, step: int) -> None:
        self._steps_taken = step

    @contextmanager
    def step_hidden(self) -> Iterator[None]:
        """For code that may be replayed: it learns of the step only through `phase` and `annealed`."""
        phase = self.phase()
        vars(self).update(phase=lambda: phase, _step_is_hidden=True)
        try:
            yield
        finally:
            del vars(self)["phase"]
            self._step_is_hidden = False

    @classmethod
    def search_space(cls, dataset: Dataset) -> Space:
        return {**dataset.hparams, **cls.space}

    @classmethod
    def check(cls, hparams: Hparams, n_domains: int) -> None:
        """Refuse, at planning time, what could not train."""
        if mistake := _domainbed_habit(cls):
            raise UserError(f"{cls.__name__} {mistake}; see docs/extending.md")
        if n_domains < cls.min_domains:
            raise UserError(f"{cls.__name__} compares domains, so it needs {cls.min_domains} or more to train on")
        if hparams["batch_size"] < cls.min_batch_size:
            raise UserError(f"{cls.__name__} needs a batch_size of {cls.min_batch_size} or more")
        if cls.linear_head_only and hparams["nonlinear_classifier"]:
            raise UserError(f"{cls.__name__} needs a linear classifier")
        compatibility.check_recipe(cls, hparams, n_domains)

    @classmethod
    def penalty_start(cls, hparams: Hparams) -> int:
        """The step from which a run trains as it will at the end. Pruning does not judge it before."""
        delays = [value for name, value in hparams.items() if name.endswith(cls._DELAYS)]
        probe = hparams["probe_steps"] if hparams.get("tuning") == "lp_ft" else 0
        return int(max([probe + hparams.get("warmup_steps", 0), *delays]))

    def make_featurizer(self) -> Featurizer:
        return self.task.make_featurizer(self.task.channels + self.extra_channels)

    def make_classifier(self) -> nn.Module:
        return heads.classifier(self.n_features, self.task.n_classes, self.hparams["nonlinear_classifier"])

    def build(self) -> None:
        """Create whatever the algorithm needs besides the featurizer and the classifier."""

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return self.adam(parameters)

    def adam(self, parameters: Iterable[nn.Parameter], **settings: Any) -> torch.optim.Optimizer:
        """Adam, or whichever the hyperparameter `optimizer` names."""
        defaults = {"lr": self.hparams["lr"], "weight_decay": self.hparams["weight_decay"]}
        name = optimisation.setting(self, self.hparams, "optimizer")
        return optimisation.create_optimizer(name, parameters, **{**defaults, **settings})

    def draw(self, batch: Batch) -> dict[str, Any]:
        """This step's numbers from `batch.random`. The step finds them in `batch.draws`."""
        return {}

    def phase(self) -> Hashable:
        """Which kind of step comes next, where there are several."""
        return None

    def objective(self, batch: Batch) -> Objective:
        """The loss to minimise, and the values to log."""
        raise NotImplementedError

    def train_step(self, batch: Batch) -> Logs:
        """Override this instead of `objective` when a step is more than one descent."""
        # A subclass with a train_step of its own steps its other optimisers there.
        is_whole_step = type(self).train_step is Algorithm.train_step
        optimizers = state.optimizers_of(self).values() if is_whole_step and self._has_several_optimizers else ()
        others = [other for other in optimizers if other is not self.optimizer]
        with ExitStack() as hooks:
            for other in others:
                hooks.enter_context(other.register_step_pre_hook(_refuse_step_in_objective))
            loss, logs = _checked(self.objective(batch))
        _descend(loss, [self.optimizer, *others])
        return logs

    def update(self, batch: Batch) -> Logs:
        with optimisation.probing(self):
            logs = self.train_step(self.with_draws(batch))
        self.step += 1
        return detached(logs)

    def with_draws(self, batch: Batch) -> Batch:
        return replace(batch, draws={name: batch.tensor(values) for name, values in self.draw(batch).items()})

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Features and logits."""
        features = self.featurizer(x)
        return features, self.classifier(features)

    def infer(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Features and logits for evaluation."""
        return self.forward(x)

    def risk(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.label_loss(self.forward(x)[1], y)

    def label_loss(self, logits: torch.Tensor, y: torch.Tensor, reduction: str = "mean") -> torch.Tensor:
        """The cross-entropy, with the run's `label_smoothing`."""
        smoothing = optimisation.setting(self, self.hparams, "label_smoothing")
        return F.cross_entropy(logits, y, reduction=reduction, label_smoothing=smoothing)

    def domain_risks(self, batch: Batch, logits: torch.Tensor) -> torch.Tensor:
        """Each domain's mean `label_loss`."""
        return batch.by_domain(self.label_loss(logits, batch.y, reduction="none")).mean(dim=1)

    def descend(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer | None = None) -> None:
        _descend(loss, [optimizer or self.optimizer])

    def gradients(self, loss: torch.Tensor, create_graph: bool = False) -> list[torch.Tensor]:
        parameters = parameters_of(self.optimizer)
        return list(torch.autograd.grad(loss, parameters, create_graph=create_graph, materialize_grads=True))

    def apply_gradients(self, gradients: Sequence[torch.Tensor]) -> None:
        for parameter, gradient in zip(parameters_of(self.optimizer), gradients, strict=True):
            # The fused optimiser reads raw memory, so a gradient must be laid out like its parameter.
            same_layout = gradient.stride() == parameter.stride()
            parameter.grad = gradient if same_layout else torch.empty_like(parameter).copy_(gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def annealed(self, at: int, before: float, after: float, new_lr: float | None = None) -> float:
        """A weight that switches at step `at`. Adam restarts there, as the gradients' scale jumps."""
        self.switches.add(at)
        if self._steps_taken == at:
            self.optimizer.state.clear()
            for group in self.optimizer.param_groups:
                group["lr"] = group["lr"] if new_lr is None else new_lr
        return before if self._steps_taken < at else after

    def modules(self) -> nn.ModuleDict:
        return nn.ModuleDict(self.attributes(nn.Module))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Every module in evaluation mode, and afterwards in the mode that it had."""
        modes = {module: module.training for module in self.modules().modules()}
        self.modules().eval()
        try:
            yield
        finally:
            state.set_modes(modes)

    def weights(self) -> dict[str, torch.Tensor]:
        """What prediction needs. The tensors are the live ones, not copies."""
        tensors = {name: tensor.detach() for name, tensor in self.attributes(torch.Tensor).items()}
        return {**self.modules().state_dict(), **tensors}

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        live = self.weights()
        for name in live.keys() | weights.keys():
            if name in live and name in weights and live[name].shape == weights[name].shape:
                live[name].copy_(weights[name])
            elif name in weights and "." not in name:  # A tensor that a step first creates, or resizes.
                setattr(self, name, weights[name].to(self.task.device))
            else:
                raise UserError(f"the saved {name} does not fit {type(self).__name__}; create its module in build()")

    def state_dict(self) -> dict[str, Any]:
        """What training needs to go on exactly."""
        return state.training_state(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state.load_training_state(self, saved)

    def attributes[T](self, kind: type[T]) -> dict[str, T]:
        return {name: value for name, value in vars(self).items() if isinstance(value, kind)}


def space_for(kind: type[Algorithm], dataset: Dataset, tuning: str = "full") -> Space:
    """The search space with that tuning's own rates, which also reach whatever an algorithm derives from `lr`."""
    if tuning in TUNING_RATES:
        dataset = copy.copy(dataset)
        vars(dataset)["hparams"] = {**dataset.hparams, "lr": TUNING_RATES[tuning]}
    return kind.search_space(dataset)


def _domainbed_habit(cls: type[Algorithm]) -> str | None:
    """What a class ported from DomainBed defines that would fail in a job, or be silently ignored."""
    if cls.update is not Algorithm.update:
        return "overrides update(); write objective(self, batch) or train_step(self, batch) instead"
    # As text, because an annotation may name what is imported only for type checkers.
    if "input_shape" in inspect.signature(cls.__init__, annotation_format=Format.STRING).parameters:
        return "has DomainBed's __init__(); create its modules in build(self) instead"
    if hasattr(cls, "predict") and cls.forward is Algorithm.forward and cls.infer is Algorithm.infer:
        return "defines predict(), which evaluation never calls; return features and logits from infer(self, x)"
    return None


def _checked(objective: Any) -> Objective:
    match objective:
        case (torch.Tensor() as loss, dict() as logs) if all(map(torch.is_tensor, logs.values())):
            return loss, logs
    raise UserError('objective() should return the loss and a dict of tensors to log, as in: loss, {"loss": loss}')


def detached(logs: Any) -> Logs:
    if not isinstance(logs, dict) or not all(map(torch.is_tensor, logs.values())):
        raise UserError('train_step() should return a dict of tensors to log, as in: {"loss": loss}')
    return {name: value.detach() for name, value in logs.items()}


def _descend(loss: torch.Tensor, optimizers: list[torch.optim.Optimizer]) -> None:
    parameters = dict.fromkeys(parameter for optimizer in optimizers for parameter in parameters_of(optimizer))
    if not parameters:
        raise UserError("the optimiser has no parameter to train; name one that has, as in descend(loss, optimizer)")
    loss.backward(inputs=list(parameters))
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()


def _refuse_step_in_objective(*_: Any) -> None:
    raise UserError("every optimiser descends objective()'s loss; to step one yourself, write train_step(self, batch)")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    """Those that are not frozen."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.requires_grad]


ALGORITHMS: Registry[Algorithm] = Registry("algorithm")
