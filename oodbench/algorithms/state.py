"""Finding, saving and restoring all that an algorithm keeps in its attributes."""

import dataclasses
import random
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from enum import Enum
from functools import cache, cached_property
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from oodbench.core.deferred import nn, torch
from oodbench.core.errors import UserError

if TYPE_CHECKING:
    from oodbench.algorithms.base import Algorithm

PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_REBUILDABLE = (*_SEQUENCES.values(), *_MAPPINGS.values())
_FIXED = ("task", "_built", "_default_optimizer", "_frozen_in_build", "_has_several_optimizers", "_step_is_hidden")


def named_parameters(algorithm: Algorithm) -> dict[str, nn.Parameter]:
    return {**dict(algorithm.modules().named_parameters()), **algorithm.attributes(nn.Parameter)}


def optimizers_of(algorithm: Algorithm) -> dict[str, torch.optim.Optimizer]:
    """Each one once, by its first path, including those in lists and dicts."""
    kind = torch.optim.Optimizer
    paths = {value: path for path, value in reversed(contents(algorithm).items()) if isinstance(value, kind)}
    return {path: optimizer for optimizer, path in reversed(paths.items())}


def training_state(algorithm: Algorithm) -> dict[str, Any]:
    parameters = named_parameters(algorithm)
    return {
        "weights": algorithm.weights(),
        "optimizers": {path: optimizer.state_dict() for path, optimizer in all_optimizers(algorithm).items()},
        "attributes": Attributes(algorithm).save(),
        "modes": {name: module.training for name, module in algorithm.modules().named_modules()},
        "trainable": {name: parameter.requires_grad for name, parameter in parameters.items()},
        "gradients": {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None},
    }


def load_training_state(algorithm: Algorithm, saved: dict[str, Any]) -> None:
    """A snapshot of format 1 has only weights, optimisers and numbers."""
    from oodbench.compute.tensor_files import load_optimizer

    for name, number in saved.get("numbers", {}).items():
        setattr(algorithm, name, number)
    algorithm.load_weights(saved["weights"])
    Attributes(algorithm).restore(saved.get("attributes", {}))
    modules, parameters, optimizers = algorithm.modules(), named_parameters(algorithm), all_optimizers(algorithm)
    for path, optimizer_state in saved["optimizers"].items():
        load_optimizer(optimizers[path], optimizer_state)
    set_modes({modules.get_submodule(name): mode for name, mode in saved.get("modes", {}).items() if name})
    for name, trainable in saved.get("trainable", {}).items():
        parameters[name].requires_grad_(trainable)
    for name, gradient in saved.get("gradients", {}).items():
        parameters[name].grad = torch.empty_like(parameters[name]).copy_(gradient)


def all_optimizers(algorithm: Algorithm) -> dict[str, torch.optim.Optimizer]:
    """With those that another one wraps, as SAM does. They come first, so that it can link up with them on loading."""
    outer = optimizers_of(algorithm)
    held = {f"{path}.{name}": value for path in outer for name, value in vars(outer[path]).items()}
    return {path: value for path, value in held.items() if isinstance(value, torch.optim.Optimizer)} | outer


def set_modes(modes: dict[nn.Module, bool]) -> None:
    """Parents must come before their children, whose modes `train` also sets."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)


def contents(algorithm: Algorithm) -> dict[str, Any]:
    """The attributes and all that is nested in them, by paths such as `queues[0]`. Modules are not entered."""
    parts, entered = _Parts(algorithm), {id(algorithm)}

    def walk(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        yield path, value
        if not isinstance(value, PLAIN) and id(value) not in entered:
            entered.add(id(value))
            for key, part in parts.of(value) or ():
                yield from walk(f"{path}[{key!r}]", part)
            entered.remove(id(value))

    return dict(found for name, value in _attributes(algorithm).items() for found in walk(name, value))


def _attributes(algorithm: Algorithm) -> dict[str, Any]:
    return {name: value for name, value in vars(algorithm).items() if name not in _FIXED}


def _has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


@cache
def _is_record(kind: type, algorithm_module: str) -> bool:
    """Whether its attributes are its state. An installed library's objects may hold anything, such as a connection."""
    if kind is SimpleNamespace or dataclasses.is_dataclass(kind):
        return True
    package = kind.__module__.partition(".")[0]
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_library = package in (*sys.stdlib_module_names, "torch") or "site-packages" in file or "dist-packages" in file
    return not is_library or package == algorithm_module.partition(".")[0]


class _Parts:
    """How to take a value apart and put it together again."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._whole = (torch.Tensor, nn.Module, torch.optim.Optimizer, Enum)

    def of(self, value: Any) -> list[tuple[Any, Any]] | None:
        """Keys and parts, or None for a value that is not taken apart."""
        if isinstance(value, self._whole) or value is self._algorithm:
            return None
        if _has_state_dict(value):
            return [("state", value.state_dict())]
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, list | tuple | set | frozenset | deque):
            return list(enumerate(value))
        if isinstance(value, np.random.Generator):
            return [("state", value.bit_generator.state)]
        if isinstance(value, np.random.RandomState):
            return [("state", value.get_state(legacy=False))]
        if isinstance(value, random.Random):
            return [("state", value.getstate())]
        if isinstance(value, torch.Generator):
            return [("state", value.get_state().tolist())]
        kind: type = type(value)
        is_record = _is_record(kind, type(self._algorithm).__module__)
        return list(vars(value).items()) if is_record and hasattr(value, "__dict__") else None

    def fill(self, value: Any, parts: dict[Any, Any]) -> Any:
        """`value` with these parts, changed in place where it can be."""
        if _has_state_dict(value):
            value.load_state_dict(parts["state"])
        elif isinstance(value, dict | set):
            value.clear()
            value.update(parts if isinstance(value, dict) else parts.values())
        elif isinstance(value, list | deque):
            value.clear()
            value.extend(parts.values())
        elif isinstance(value, tuple | frozenset):
            return getattr(value, "_make", type(value))(parts.values())
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = parts["state"]
        elif isinstance(value, np.random.RandomState):
            value.set_state(parts["state"])
        elif isinstance(value, random.Random):
            value.setstate(parts["state"])
        elif isinstance(value, torch.Generator):
            value.set_state(torch.tensor(parts["state"], dtype=torch.uint8, device="cpu"))
        else:
            vars(value).clear()
            vars(value).update(parts)
        return value


class Attributes:
    """One saving or one restoring of an algorithm's attributes, as a tree of tensors and JSON values.

    Nothing is pickled. So an object that is not a plain container must be there to be filled, made by `build`.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, self._parts = algorithm, _Parts(algorithm)
        self._visited: dict[int, tuple[str, Any]] = {}
        self._restored: dict[str, Any] = {}

    def save(self) -> dict[str, Any]:
        attributes = _attributes(self._algorithm).items()
        return {name: self._saved(name, value) for name, value in attributes if not isinstance(value, torch.Tensor)}

    def restore(self, saved: dict[str, Any]) -> None:
        live = vars(self._algorithm)
        for name, node in saved.items():
            live[name] = self._restored_from(name, node, live.get(name))

    @cached_property
    def _members(self) -> dict[str, Any]:
        """The modules and their tensors, which a list may refer to."""
        modules = self._algorithm.modules()
        tensors = {**dict(modules.named_parameters()), **dict(modules.named_buffers())}
        return {**dict(modules.named_modules()), **tensors, **self._algorithm.attributes(torch.Tensor)}

    @cached_property
    def _member_names(self) -> dict[Any, str]:
        return {_identity(member): name for name, member in self._members.items()}

    def _saved(self, path: str, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return {"array": torch.from_numpy(np.array(value)), "scalar": isinstance(value, np.generic)}
        if type(value) in PLAIN or isinstance(value, np.str_):
            return value
        is_nested = path not in vars(self._algorithm)
        if is_nested and isinstance(value, torch.Tensor | nn.Module) and _identity(value) in self._member_names:
            detached = isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
            return {"member": self._member_names[_identity(value)], "detached": detached}
        if isinstance(value, torch.Tensor):
            return {"values": value.detach(), "on_device": value.device.type == self._algorithm.task.device.type}
        if id(value) in self._visited:
            return {"same_as": self._visited[id(value)][0]}
        parts = self._parts.of(value)
        if type(value) not in _REBUILDABLE and not self._was_built(path, value, is_saved=parts is not None):
            raise UserError(
                f"a resumed run would lose {type(self._algorithm).__name__}'s {path}, a {type(value).__name__} that a "
                "step made; make it in build(), or keep its state in tensors, numbers, lists and dicts"
            )
        if parts is None:
            return {}
        if not isinstance(value, tuple | frozenset):
            self._visited[id(value)] = path, value  # Holding it keeps its id from being reused.
        saved = [(self._saved(f"a key of {path}", key), self._saved(f"{path}[{key!r}]", part)) for key, part in parts]
        return {"kind": type(value).__name__, "parts": saved, "maxlen": getattr(value, "maxlen", None)}

    def _was_built(self, path: str, value: Any, is_saved: bool) -> bool:
        """What is saved can be loaded into any object of its type. Anything else must still be the one built."""
        built = self._algorithm._built.get(path)
        if is_saved or isinstance(value, nn.Module | torch.optim.Optimizer):
            return type(built) is type(value)
        return built is value or (isinstance(value, MethodType) and built == value)

    def _restored_from(self, path: str, node: Any, built: Any) -> Any:
        match node:
            case {"array": tensor, "scalar": scalar}:
                return tensor.numpy()[()] if scalar else tensor.numpy().copy()
            case {"member": name, "detached": detached}:
                return self._members[name].detach() if detached else self._members[name]
            case {"values": tensor, "on_device": on_device}:
                return tensor.to(self._algorithm.task.device if on_device else "cpu")
            case {"same_as": other}:
                return self._restored[other]
            case {"kind": kind, "parts": saved, "maxlen": maxlen}:
                reusable = type(built).__name__ == kind and getattr(built, "maxlen", None) == maxlen
                old_parts = dict(self._parts.of(built) or ())
                if kind in _SEQUENCES | _MAPPINGS and (not reusable or id(built) in self._visited):
                    built = deque(maxlen=maxlen) if kind == "deque" else (_SEQUENCES | _MAPPINGS)[kind]()
                self._visited[id(built)], self._restored[path] = (path, built), built
                parts = {}
                for saved_key, part in saved:
                    key = self._restored_from(f"a key of {path}", saved_key, None)
                    parts[key] = self._restored_from(f"{path}[{key!r}]", part, old_parts.get(key))
                return self._parts.fill(built, parts)
            case {}:
                return built
        return node


def _identity(member: Any) -> Any:
    """Equal for a parameter and its `detach()`."""
    if isinstance(member, torch.Tensor) and member.numel():
        return member.data_ptr(), member.shape, member.stride()
    return id(member)
