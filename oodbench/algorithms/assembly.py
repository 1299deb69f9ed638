"""What follows an algorithm's `build`: the move to the device, and the checks that all its parameters can train."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from oodbench.algorithms.state import contents, named_parameters, optimizers_of
from oodbench.core.deferred import nn, torch
from oodbench.core.errors import UserError

if TYPE_CHECKING:
    from oodbench.algorithms.base import Algorithm

_CALLED_BY_THE_LOOP = {"attributes", "evaluating", "load_weights", "modules", "state_dict", "update", "weights"}


def check_names(algorithm: Algorithm) -> None:
    for name in _CALLED_BY_THE_LOOP & vars(algorithm).keys():
        raise UserError(f"{type(algorithm).__name__}'s self.{name} hides the method {name}(); give it another name")


def start_from(algorithm: Algorithm, head: dict[str, torch.Tensor]) -> None:
    shapes = {name: tensor.shape for name, tensor in algorithm.classifier.state_dict().items()}
    if shapes != {name: tensor.shape for name, tensor in head.items()}:
        raise UserError(f"{type(algorithm).__name__}'s classifier is not one linear layer, as a zero-shot head is")
    algorithm.classifier.load_state_dict(head)


def move_to_device(algorithm: Algorithm) -> None:
    """Parameters stay the same objects, so the optimisers that hold them go on working."""
    device, dtype = algorithm.task.device, algorithm.task.dtype
    for module in algorithm.attributes(nn.Module).values():
        module.to(device, dtype)
    for value in contents(algorithm).values():
        if isinstance(value, torch.Tensor):
            value.data = value.data.to(device, dtype if value.is_floating_point() else None)
    for optimizer in optimizers_of(algorithm).values():
        if optimizer.state:  # Some, such as Adagrad, make their state at once. Loading casts it like its parameter.
            with torch.optim.preserve_state_dtype_on_load(False):
                optimizer.load_state_dict(optimizer.state_dict())


def unowned_parameters(algorithm: Algorithm) -> dict[str, nn.Parameter]:
    """Those that require a gradient and that no optimiser holds."""
    owned = _held_by(optimizers_of(algorithm).values())
    return {name: p for name, p in named_parameters(algorithm).items() if p.requires_grad and p not in owned}


def _held_by(optimizers: Iterable[torch.optim.Optimizer]) -> set[nn.Parameter]:
    return {parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]}


def check_default_optimizer(algorithm: Algorithm) -> None:
    """If `build` read it, it took every parameter that was free at that moment."""
    default, optimizers = algorithm._default_optimizer, list(optimizers_of(algorithm).values())
    if default and default in optimizers and _held_by([default]) & _held_by(set(optimizers) - {default}):
        raise UserError(
            f"{type(algorithm).__name__}'s self.optimizer took parameters that a later optimiser holds too; "
            "in build(), make the other optimisers before reading self.optimizer"
        )


def check_built(algorithm: Algorithm) -> None:
    name, modules = type(algorithm).__name__, algorithm.modules()
    known = {*modules.parameters(), *modules.buffers(), *algorithm.attributes(torch.Tensor).values()}
    for path, value in contents(algorithm).items():
        is_stray_module = isinstance(value, nn.Module) and not known >= {*value.parameters(), *value.buffers()}
        if is_stray_module or (isinstance(value, nn.Parameter) and value not in known):
            raise UserError(
                f"{name}'s {path} would be neither trained nor saved; hold it in an attribute of its own, "
                "or in an nn.ModuleList, nn.ModuleDict or nn.ParameterList"
            )
    if left_out := unowned_parameters(algorithm):
        raise UserError(
            f"{name}'s self.optimizer leaves out parameters of {owners(left_out)}. In build(), create them before "
            "self.optimizer and give them to it or to another optimiser, or freeze them with requires_grad_(False)"
        )


def check_thawed(algorithm: Algorithm) -> None:
    if thawed := [name for name in unowned_parameters(algorithm) if name in algorithm._frozen_in_build]:
        raise UserError(
            f"{type(algorithm).__name__} unfroze parameters of {owners(thawed)} that no optimiser holds; "
            "in build(), make self.optimizer before freezing them"
        )


def owners(parameter_names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(f"self.{name.partition('.')[0]}" for name in parameter_names))
