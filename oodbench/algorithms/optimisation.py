"""The shared hyperparameters that shape a descent: the optimiser, its rates, clipping, and LP-FT's probe.

Rates and clipping are applied by hooks around an optimiser's step. So they reach any algorithm's own optimiser,
and since they follow from the step's number alone, a resumed run needs no state for them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from oodbench.algorithms.state import all_optimizers
from oodbench.core.deferred import nn, torch
from oodbench.core.errors import UserError
from oodbench.datasets.shared_hparams import ADAM_LIKE, RECIPE_DEFAULTS
from oodbench.hparams import Hparams

if TYPE_CHECKING:
    from oodbench.algorithms.base import Algorithm

_FUSED = ("adam", "adamw")
_MADE_AS, _SCALE, _BASE_RATE = "made_as", "layer_scale", "base_lr"
"""Our keys in a parameter group."""


def setting(algorithm: Algorithm | type[Algorithm], hparams: Hparams, name: str) -> Any:
    """A shared hyperparameter. An algorithm that declares the name itself also gives it its meaning."""
    kind = algorithm if isinstance(algorithm, type) else type(algorithm)
    return RECIPE_DEFAULTS[name] if name in kind.space else hparams.get(name, RECIPE_DEFAULTS[name])


def changed(algorithm: Algorithm | type[Algorithm], hparams: Hparams, *names: str) -> list[str]:
    return [name for name in names if setting(algorithm, hparams, name) != RECIPE_DEFAULTS[name]]


def create_optimizer(name: str, parameters: Iterable[Any], **settings: Any) -> torch.optim.Optimizer:
    if name == "adam":
        return torch.optim.Adam(parameters, **settings, fused=True)
    from timm.optim import create_optimizer_v2

    if "betas" in settings:
        require_betas("this algorithm", name)
    optimizer = create_optimizer_v2(list(parameters), name, **settings, **({"fused": True} if name in _FUSED else {}))
    for group in optimizer.param_groups:
        group[_MADE_AS] = name
    return optimizer


def require_betas(algorithm: str, optimizer: str) -> None:
    if optimizer not in ADAM_LIKE:
        raise UserError(f"{algorithm} sets Adam's two betas, which the optimizer {optimizer} does not have")


def rate_factor(step: int, steps: int, warmup_steps: int, schedule: str) -> float:
    """Linear up to 1, then constant or half a cosine that would reach 0 just after the last step."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (1 + math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))) / 2 if schedule == "cosine" else 1


def allows_replay(algorithm: Algorithm) -> bool:
    """A replay repeats the rates that it recorded, and few optimisers can be recorded."""
    own = partial(setting, algorithm, algorithm.hparams)
    has_schedule = changed(algorithm, algorithm.hparams, "lr_schedule", "warmup_steps")
    return not has_schedule and own("tuning") != "lp_ft" and own("optimizer") in _FUSED


def steer(algorithm: Algorithm) -> None:
    """Apply the settings to the optimisers of the featurizer and classifier. An adversary's keeps its own rate."""
    own, has = partial(setting, algorithm, algorithm.hparams), partial(changed, algorithm, algorithm.hparams)
    network = {*algorithm.featurizer.parameters(), *algorithm.classifier.parameters()}
    for optimizer in all_optimizers(algorithm).values():
        groups = [group for group in optimizer.param_groups if not network.isdisjoint(group["params"])]
        if not groups:
            continue
        if has("optimizer") and not any(_MADE_AS in group for group in groups):
            raise UserError(
                f"{type(algorithm).__name__} makes its own optimiser; use self.adam() or leave out optimizer"
            )
        if has("optimizer", "layer_decay"):
            _regroup(algorithm, optimizer, own("layer_decay"))
        if has("lr_schedule", "warmup_steps", "layer_decay", "grad_clip") or own("tuning") == "lp_ft":
            optimizer.register_step_pre_hook(partial(_before_step, algorithm))
            optimizer.register_step_post_hook(_after_step)


def _regroup(algorithm: Algorithm, optimizer: torch.optim.Optimizer, layer_decay: float) -> None:
    """By layer, and with biases and norms' scales apart, as they get no weight decay."""
    from oodbench.networks.backbones import heights

    below = heights(algorithm.featurizer.backbone) if layer_decay != 1 else {}
    groups = []
    for group in optimizer.param_groups:
        parts: dict[tuple[int, bool], list[nn.Parameter]] = defaultdict(list)
        for parameter in group["params"]:
            parts[below.get(parameter, 0), parameter.ndim > 1].append(parameter)
        for (height, decays), parameters in parts.items():
            decay = {} if decays else {"weight_decay": 0.0}
            groups.append({**group, **decay, "params": parameters, _SCALE: layer_decay**height})
    optimizer.param_groups[:] = groups  # An optimiser that wraps this one shares the list.


def _probe_steps(algorithm: Algorithm) -> int:
    own = partial(setting, algorithm, algorithm.hparams)
    return own("probe_steps") if own("tuning") == "lp_ft" else 0


@contextmanager
def probing(algorithm: Algorithm) -> Iterator[None]:
    """Spares the backbone's backward pass in the steps in which LP-FT trains the head alone."""
    if algorithm.step >= _probe_steps(algorithm):
        yield
        return
    algorithm.featurizer.is_held_still = True
    try:
        yield
    finally:
        algorithm.featurizer.is_held_still = False


def _before_step(algorithm: Algorithm, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    own, start = partial(setting, algorithm, algorithm.hparams), _probe_steps(algorithm)
    step = algorithm._steps_taken - start
    if step < 0:
        algorithm.featurizer.backbone.zero_grad()  # Even a zero gradient would let weight decay move it.
    if own("grad_clip"):
        nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], own("grad_clip"))
    if own("lr_schedule") != "constant" and algorithm.task.steps is None:
        raise UserError("a schedule needs to know the number of steps; give it to the Task")
    steps = (algorithm.task.steps or 0) - start
    factor = 0 if step < 0 else rate_factor(step, steps, own("warmup_steps"), own("lr_schedule"))
    for group in optimizer.param_groups:
        base = group.setdefault(_BASE_RATE, group["lr"])
        group["lr"] = own("probe_lr") if step < 0 else base * factor * group.get(_SCALE, 1)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group.pop(_BASE_RATE, group["lr"])
