"""A model's class probabilities on some images, and the file that keeps them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from oodbench.core.errors import UserError
from oodbench.core.files import whole

FILE_NAME = "predictions.safetensors"
MAX_FULL_CLASSES = 32
"""With more classes, only the probabilities of the predicted class and of the true one are kept."""
NO_CLASS = -1
"""What an image is predicted as when its outputs are not numbers. It is wrong, with every class equally likely."""
_LOWEST = float(np.finfo(np.float16).min)


class Unavailable(UserError):
    """What was stored cannot give the figure asked for."""


@dataclass(frozen=True, eq=False)
class Predictions:
    n_classes: int
    indices: np.ndarray
    """Each image's position in its domain."""
    labels: np.ndarray
    groups: np.ndarray
    """Each image's subpopulation; -1 for none."""
    predicted: np.ndarray
    weights: np.ndarray
    """Equal, unless domains are pooled. A metric uses them as scikit-learn's `sample_weight`."""
    read_scores: Callable[[], np.ndarray]
    """Float16: each logit less the largest, or with many classes the predicted and true classes' log probabilities."""

    @classmethod
    def of(
        cls,
        logits: np.ndarray,
        labels: np.ndarray,
        indices: np.ndarray,
        groups: np.ndarray | None = None,
        predicted: np.ndarray | None = None,
    ) -> Predictions:
        """Rounded as they will be stored, so that a figure is the same before and after. `predicted` is the argmax."""
        logits, (n, n_classes) = np.asarray(logits, np.float32), logits.shape
        best = logits.argmax(axis=1)
        top = logits[np.arange(n), best][:, None]
        usable = np.isfinite(top)
        scores = np.subtract(logits, top, out=np.zeros_like(logits), where=usable)
        if n_classes > MAX_FULL_CLASSES:
            log_confidence = -np.log(np.exp(scores).sum(axis=1, dtype=np.float64))
            scores = np.stack([log_confidence, log_confidence + scores[np.arange(n), labels]], axis=1)
        rounded = np.maximum(scores, _LOWEST).astype(np.float16)
        predicted = np.where(usable[:, 0], best, NO_CLASS) if predicted is None else predicted
        groups = np.full(n, -1) if groups is None else groups
        indices, labels, groups, predicted = map(_narrowed, (indices, labels, groups, predicted))
        return cls(n_classes, indices, labels, groups, predicted, np.ones(n), lambda: rounded)

    @classmethod
    def pooled(cls, domains: Sequence[Predictions]) -> Predictions:
        """Several domains' images together, each domain with the same total weight."""
        if len(domains) == 1:
            return domains[0]
        return cls(
            domains[0].n_classes,
            np.concatenate([domain.indices for domain in domains]),
            np.concatenate([domain.labels for domain in domains]),
            np.concatenate([domain.groups for domain in domains]),
            np.concatenate([domain.predicted for domain in domains]),
            np.concatenate([domain.weights / domain.weights.sum() for domain in domains]),
            lambda: np.concatenate([domain.scores for domain in domains]),
        )

    def take(self, rows: np.ndarray) -> Predictions:
        taken = {name: getattr(self, name)[rows] for name in ("indices", "labels", "groups", "predicted", "weights")}
        return replace(self, **taken, read_scores=lambda: self.scores[rows])

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def scores(self) -> np.ndarray:
        return self.read_scores()

    @property
    def hits(self) -> np.ndarray:
        return np.equal(self.predicted, self.labels)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """[images, classes]."""
        if self.n_classes > MAX_FULL_CLASSES:
            raise Unavailable(f"every class's probability is stored only for up to {MAX_FULL_CLASSES} classes")
        odds = _exp(self.scores)
        return odds / (odds @ np.ones(self.n_classes))[:, None]

    @property
    def confidence(self) -> np.ndarray:
        """The predicted class's probability."""
        return self._probability(self.predicted, stored_column=0)

    @property
    def label_probability(self) -> np.ndarray:
        return self._probability(self.labels, stored_column=1)

    def _probability(self, classes: np.ndarray, stored_column: int) -> np.ndarray:
        if self.n_classes > MAX_FULL_CLASSES:
            return _exp(self.scores[:, stored_column])
        odds = _exp(self.scores)
        return odds[np.arange(len(self)), classes] / (odds @ np.ones(self.n_classes))


def _exp(halves: np.ndarray) -> np.ndarray:
    """Float16 has so few values that looking them up is several times faster than converting them."""
    return _exp_table().take(halves.view(np.uint16))


@cache
def _exp_table() -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.exp(np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float64))


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.min_scalar_type(-1 - int(numbers.max(initial=0))))


def split_name(env: int, part: str) -> str:
    """Of a training run's split, as in its records: `part` is "in" or "out"."""
    return f"env{env}_{part}"


class PredictionSet:
    """One job's predictions by split and version. A version is a run's step, or the number of a post-hoc setting."""

    def __init__(self) -> None:
        self._splits: dict[str, dict[int, Predictions]] = {}

    def add(self, split: str, version: int, predictions: Predictions) -> None:
        versions = self._splits.setdefault(split, {})
        if versions:
            first = next(iter(versions.values()))
            assert np.array_equal(first.indices, predictions.indices), "a split's versions have the same images"
            shared = {name: getattr(first, name) for name in ("indices", "labels", "groups", "weights")}
            predictions = replace(predictions, **shared)
        versions[version] = predictions

    def get(self, split: str, version: int) -> Predictions:
        try:
            return self._splits[split][version]
        except KeyError:
            raise Unavailable(f"no predictions were stored for {split}") from None

    def arrays(self) -> dict[str, np.ndarray]:
        """What the file holds. A snapshot can hold the same, for `from_arrays`."""
        arrays: dict[str, np.ndarray] = {}
        for split, versions in self._splits.items():
            first = next(iter(versions.values()))
            own = {name: getattr(first, name) for name in ("indices", "labels", "groups")} | {
                "classes": np.array([first.n_classes]),
                "versions": np.array(list(versions)),
                "predicted": np.stack([version.predicted for version in versions.values()]),
                "scores": np.stack([version.scores for version in versions.values()]),
            }
            arrays |= {f"{split}.{name}": array for name, array in own.items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> PredictionSet:
        found = cls()
        for split in (key.removesuffix(".versions") for key in arrays if key.endswith(".versions")):
            found._splits[split] = _versions(split, arrays.__getitem__)
        return found

    def write(self, folder: Path) -> None:
        with whole(folder / FILE_NAME) as scratch:
            save_file(self.arrays(), scratch)


class _Stored(PredictionSet):
    """Reads a split when it is asked for, and probabilities only when a metric needs them."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = safe_open(path, "numpy")
        self._keys = set(self._file.keys())

    def get(self, split: str, version: int) -> Predictions:
        if split not in self._splits and f"{split}.versions" in self._keys:
            read = cache(self._file.get_tensor)
            self._splits[split] = _versions(split, read)
        return super().get(split, version)


def _versions(split: str, read: Callable[[str], np.ndarray]) -> dict[int, Predictions]:
    names = ("classes", "versions", "indices", "labels", "groups", "predicted")
    classes, versions, indices, labels, groups, predicted = (read(f"{split}.{name}") for name in names)
    weights = np.ones(len(labels))

    def read_row(row: int) -> np.ndarray:
        return read(f"{split}.scores")[row]

    return {
        version: Predictions(int(classes[0]), indices, labels, groups, predicted[row], weights, partial(read_row, row))
        for row, version in enumerate(versions.tolist())
    }


def read_predictions(folder: Path) -> PredictionSet:
    """Those of a run, or of a post-hoc job."""
    path = folder / FILE_NAME
    try:
        status = path.stat()
        return _open(path, status.st_ino, status.st_mtime_ns)
    except FileNotFoundError:
        raise Unavailable("no predictions were stored") from None
    except SafetensorError:
        raise Unavailable(f"{path} is damaged") from None


@lru_cache(maxsize=16)
def _open(path: Path, _inode: int, _modified: int) -> PredictionSet:
    return _Stored(path)
