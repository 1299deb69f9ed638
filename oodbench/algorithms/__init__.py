"""One method per file. Importing this package registers them all, without importing torch."""

import importlib
import pkgutil

from oodbench.algorithms.base import ALGORITHMS, Algorithm
from oodbench.algorithms.inputs import Batch, Task

__all__ = ["ALGORITHMS", "Algorithm", "Batch", "Task"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
