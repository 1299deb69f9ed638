"""Exact resume for a loop whose randomness depends on the step number alone."""

import logging
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from oodbench.compute import interruption
from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.core import layout
from oodbench.core.hashing import seed_hash

log = logging.getLogger(__name__)


def seed_everything(*parts: object) -> None:
    """Seeding afresh at each step means that a snapshot needs no generator state or data position."""
    seed = seed_hash(*parts)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


class Snapshots:
    def __init__(self, folder: Path, every_seconds: float) -> None:
        self._path = folder / layout.SNAPSHOT
        self._every_seconds = every_seconds
        self._last = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        try:
            state = load_tree(self._path)
        except SafetensorError as error:
            log.warning("Starting again, because %s is damaged: %s", self._path, error)
            return None
        log.info("Resuming at step %d", state["step"])
        return state

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

    def offer(self, state: Callable[[], dict[str, Any]]) -> bool:
        """Call between steps. Saves if it is time to, and stops the job if that was requested."""
        stopping = interruption.requested()
        if not stopping and time.monotonic() - self._last < self._every_seconds:
            return False
        self.save(state())
        if stopping:
            raise interruption.Interrupted
        return True

    def save(self, state: dict[str, Any]) -> None:
        save_tree(self._path, state)
        self._last = time.monotonic()
