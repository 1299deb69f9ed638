"""Passes of images through a model, each made once for all the settings, methods and rules that need it."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock

from oodbench.compute import interruption
from oodbench.compute.clock import clock, device_name
from oodbench.core.deferred import torch
from oodbench.core.hashing import digest
from oodbench.datasets.trial import TrialData
from oodbench.posthoc.images import PLAIN, Images, Outputs, View
from oodbench.posthoc.stopwatch import Stopwatch
from oodbench.results.posthoc import Member
from oodbench.results.protocol import network_of

if TYPE_CHECKING:
    from oodbench.training.features import FeatureCache
    from oodbench.training.models import Classifier

FOLDER = "posthoc_cache"
_BLOCK = 1024
_EMBEDDING_BATCH = 32


def infer(model: Classifier, images: Images, view: View = PLAIN) -> Outputs:
    """In the batches of training's evaluation, on which some algorithms' predictions depend."""
    from oodbench.training.evaluation import EVALUATION_BATCH

    return _joined(model, map(view.apply, images.batches(EVALUATION_BATCH, model.device)))


def _joined(model: Classifier, batches: Iterable[torch.Tensor]) -> Outputs:
    outputs = []
    for batch in batches:
        interruption.check()
        with torch.no_grad():
            outputs.append([tensor.cpu() for tensor in model.algorithm.infer(batch.to(model.device))])
    return Outputs(*map(torch.cat, zip(*outputs, strict=True)))


class Passes:
    """The cache in a sweep's folder. It charges the stopwatch for each pass, whether that is made or read."""

    def __init__(self, root: Path, data: TrialData, stopwatch: Stopwatch) -> None:
        self._folder, self._data, self._stopwatch = root / FOLDER, data, stopwatch
        self.cache_dir = Path(data.dataset.ref.cache_dir)
        """The one that all sweeps share."""
        self._feature_caches: dict[str, FeatureCache] = {}

    def outputs(self, model: Classifier, member: Member | None, images: Images, view: View) -> Outputs:
        """`member` is the checkpoint that the model still equals, if any."""
        with self._stopwatch.paused():
            seconds = self._seconds_per_image(model, images, view)
            outputs = self._outputs(model, member, images, view)
        self._stopwatch.charge(seconds * len(images))
        return outputs

    def _outputs(self, model: Classifier, member: Member | None, images: Images, view: View) -> Outputs:
        from oodbench.training.evaluation import EVALUATION_BATCH
        from oodbench.training.features import feature_cache

        if cache := feature_cache(model.blueprint, self._data):
            cache = self._feature_caches.setdefault(cache.key, cache)
            return _joined(model, self._embeddings(cache, images, view, model.device).split(EVALUATION_BATCH))
        if member is None:
            return infer(model, images, view)
        precision = model.blueprint.hardware().precision
        key = [member, precision, self._pixels_key(images), images.indices.tolist(), view.name]
        return Outputs(*self._remembered("outputs", key, partial(infer, model, images, view)))

    def _embeddings(self, cache: FeatureCache, images: Images, view: View, device: torch.device) -> torch.Tensor:
        """A frozen backbone's. They are kept by blocks of a domain, so every row, trial and target shares them."""
        assert images.portion
        env, indices = images.portion.env, images.indices
        if view is PLAIN and not images.portion.corruption:
            return torch.from_numpy(cache.embeddings(env)[indices])

        def embed(block: int) -> torch.Tensor:
            interruption.check()
            rows = np.arange(len(self._data.labels(env)))[block * _BLOCK :][:_BLOCK]
            batches = Images(images.name, images.pixels, rows).batches(_EMBEDDING_BATCH, device)
            with torch.no_grad():
                return torch.cat([cache.featurizer.embed(view.apply(batch)).cpu() for batch in batches])

        key, blocks, found = [cache.key, self._pixels_key(images), view.name], indices // _BLOCK, []
        for block in np.unique(blocks).tolist():
            embedded = self._remembered("embeddings", [*key, block], partial(embed, block))
            found.append(embedded[indices[blocks == block] % _BLOCK])
        return torch.cat(found)[blocks.argsort(kind="stable").argsort()]

    def _seconds_per_image(self, model: Classifier, images: Images, view: View) -> float:
        """Measured once for each architecture, view and device, on one batch after another to warm up."""
        from oodbench.training.evaluation import EVALUATION_BATCH

        def measure() -> float:
            some = Images(images.name, images.pixels, np.resize(images.indices, EVALUATION_BATCH))
            (batch,) = some.batches(EVALUATION_BATCH, model.device)
            model(view.apply(batch))
            start = clock()
            model(view.apply(batch))
            return (clock() - start) / len(batch)

        own = model.blueprint
        network = [own.algorithm, network_of(own.hparams), own.image_size, own.hardware().precision]
        return float(self._remembered("seconds", [network, view.name, device_name()], measure))

    def _pixels_key(self, images: Images) -> list[Any]:
        assert images.portion
        domain, corruption = self._data.contents.domains[images.portion.env], images.portion.corruption
        return [domain.fingerprint, self._data.dataset.image_size, corruption and str(corruption)]

    def _remembered(self, kind: str, key: list[Any], compute: Callable[[], Any]) -> Any:
        from safetensors import SafetensorError

        from oodbench.compute.tensor_files import load_tree, save_tree

        path = self._folder / kind / f"{digest(key)}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            try:
                return load_tree(path)
            except FileNotFoundError, SafetensorError:
                save_tree(path, value := compute())
                return value
