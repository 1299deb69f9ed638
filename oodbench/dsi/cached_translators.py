"""A cell's source models, with all that they make kept on disk. No classifier is involved, so all rows share it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oodbench.compute.clock import clock, device_name
from oodbench.core import layout
from oodbench.core.hashing import digest
from oodbench.datasets.trial import TrialData
from oodbench.diffusion.precision import denoiser_hardware
from oodbench.diffusion.sampling import Translator, restored
from oodbench.diffusion.weights import schedule_steps
from oodbench.dsi.gate import reconstruction_errors
from oodbench.dsi.logit_blocks import BLOCK_SIZE
from oodbench.dsi.options import Options
from oodbench.dsi.rates import CALL, Rates, note_rates, read_rates
from oodbench.dsi.selected import load_translators
from oodbench.dsi.transfer_cache import cached_transfers
from oodbench.results.parts import Portion
from oodbench.training.batches import as_floats


class Block(NamedTuple):
    """As many of a portion's images as are in memory at a time."""

    portion: Portion
    number: int
    indices: np.ndarray


def blocks_of(portions: list[Portion]) -> list[Block]:
    return [
        Block(portion, number, portion.indices[start : start + BLOCK_SIZE])
        for portion in portions
        for number, start in enumerate(range(0, len(portion.indices), BLOCK_SIZE))
    ]


class CachedTranslators:
    def __init__(self, options: Options, root: Path, data: TrialData, precision: str) -> None:
        self._options, self._root, self._data = options, root, data
        self._versions = options.model_versions(root)
        self._hardware = denoiser_hardware(options.variant.denoiser, precision)
        self._rates_folder = (
            root / layout.TRANSFER_CACHE / digest([self._versions, options.variant.sampler.model_dump()])
        )
        self.n_transferred = 0

    def rates(self) -> Rates:
        """As measured by whichever job made the transfers."""
        return read_rates(self._rates_folder).get(device_name(), {})

    @cached_property
    def schedule_steps(self) -> list[int]:
        """Of each source model. Empty for `exact`."""
        denoiser = self._options.variant.denoiser
        if denoiser.kind == "exact":
            return []
        base = getattr(denoiser, "pretrained", None)
        return [schedule_steps(model, base) for model in self._options.model_folders(self._root).values()]

    def images(self, block: Block) -> Tensor:
        return as_floats(torch.from_numpy(block.portion.pixels(self._data)[block.indices]), self._hardware.device)

    def transfers(
        self, block: Block, images: Tensor, start_time: float, source: int, rows: Tensor | None = None
    ) -> Tensor:
        """Of these rows of the block, whose `images` are given to save reading them again. By default, of all."""

        def transfer(missing: Tensor) -> Tensor:
            self.n_transferred += len(missing)
            translator = self._translators[source]
            calls = translator.sampler.calls(start_time, *self.schedule_steps[source : source + 1])
            with self._timing(calls * len(missing)):
                return translator.transfer(images[missing], start_time)

        model = [self._versions[source], self._options.variant.sampler.model_dump(), start_time]
        return restored(self._cached(model, block, rows, transfer), images)

    def errors(self, block: Block, start_time: float) -> Tensor:
        def measure(missing: Tensor) -> Tensor:
            translators, images = self._translators, self.images(block)[missing]
            with self._timing(len(translators) * len(missing)):
                return reconstruction_errors(translators, images, start_time)

        return self._cached(["errors", self._versions, start_time], block, None, measure)

    @contextmanager
    def _timing(self, calls: int) -> Iterator[None]:
        started = clock()
        yield
        note_rates(self._rates_folder, {CALL: (clock() - started) / calls})

    def _cached(self, model: list[Any], block: Block, rows: Tensor | None, make: Callable[[Tensor], Tensor]) -> Tensor:
        data = self._data
        pixels = [data.contents.domains[block.portion.env].fingerprint, data.dataset.image_size, block.indices.tolist()]
        pixels += [str(block.portion.corruption)] if block.portion.corruption else []
        path = self._root / layout.TRANSFER_CACHE / digest([*model, data.trial_seed]) / f"{digest(pixels)}.safetensors"
        return cached_transfers(path, torch.arange(len(block.indices)) if rows is None else rows, make)

    @cached_property
    def _translators(self) -> list[Translator]:
        """Not loaded at all when everything is in the cache."""
        data = self._data
        loaded = load_translators(self._options, self._root, self._hardware, data.dataset.image_size, data.trial_seed)
        return list(loaded.values())
