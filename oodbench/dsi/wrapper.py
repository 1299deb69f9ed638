"""DSI around any classifier and any translators."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from oodbench.core.plugins import load_plugins
from oodbench.dsi.cascade import Prediction, cascade
from oodbench.dsi.settings import Cascade
from oodbench.results.choosing import Choice, Query, choose

if TYPE_CHECKING:
    import pandas as pd

Translate = Callable[[Tensor, float], Tensor]


class DSI:
    """`classifier` maps a batch to logits. A translator maps a batch and a start time to a like batch.

    Oodbench's own translators and `predict_folder` use [n, channels, side, side] in [0, 1], so any
    normalisation belongs inside the classifier. The keywords are those of `Cascade`.
    """

    def __init__(
        self,
        classifier: Callable[[Tensor], Tensor],
        translators: Mapping[str, Translate] | Sequence[Translate] = (),
        *,
        classes: Sequence[str] | None = None,
        image_size: int = 224,
        **setting: Any,
    ) -> None:
        self.classifier, self.classes, self.image_size = classifier, classes, image_size
        if not isinstance(translators, Mapping):
            translators = {f"source{number}": translator for number, translator in enumerate(translators)}
        self.translators = dict(translators)
        self.setting = Cascade.parse({key: list(v) if isinstance(v, tuple) else v for key, v in setting.items()})
        self.setting.check_members(list(self.translators))

    @classmethod
    def from_sweep(
        cls,
        input_dir: str | Path,
        *,
        dsi: str | None = None,
        selection: str = "validation",
        dataset: str | None = None,
        algorithm: str | None = None,
        row: str | None = None,
        test_domain: int | str | None = None,
        train_domain: int | str | None = None,
        trial_seed: int = 0,
        plugins: Sequence[str | Path] = (),
    ) -> "DSI":
        """The model behind one cell of a sweep's table; with `dsi`, also that variant's denoisers and setting."""
        load_plugins(plugins)
        query = Query(dsi, selection, dataset, algorithm, row, test_domain, train_domain, trial_seed)
        return cls.from_choice(choose(Path(input_dir), query))

    @classmethod
    def from_choice(cls, choice: Choice) -> "DSI":
        from oodbench.dsi.selected import load_selected

        classifier, translators = load_selected(choice)
        blueprint, setting = classifier.blueprint, choice.tried.setting if choice.tried else {"threshold": 0.0}
        return cls(classifier, translators, classes=blueprint.classes, image_size=blueprint.image_size, **setting)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Prediction:
        names = list(self.translators)
        latest = {names[source]: images.clone() for source in self.setting.source_indices(names)}

        def transferred(start_time: float, source: int, rows: Tensor) -> Tensor:
            moved = self.translators[names[source]](images[rows], start_time)
            latest[names[source]][rows] = moved.to(images)
            return self._classify(moved)

        with _evaluating(self.classifier):
            outcome = cascade(self._classify(images), transferred, self.setting, names)
        return Prediction(outcome.logits.argmax(dim=1), outcome.confidences, outcome.logits, outcome.levels, latest)

    def predict_folder(self, images: str | Path, transfers_dir: str | Path | None = None) -> "pd.DataFrame":
        """Path, label, confidence and level of every picture below a folder; optionally saves the transfers."""
        from oodbench.dsi.pictures import predict_pictures

        destination = Path(transfers_dir) if transfers_dir else None
        return predict_pictures(self, self.classes, self.image_size, Path(images), destination)

    def _classify(self, images: Tensor) -> Tensor:
        weight = next(self.classifier.parameters(), None) if isinstance(self.classifier, nn.Module) else None
        return self.classifier(images if weight is None else images.to(weight)).cpu()


@contextmanager
def _evaluating(classifier: Any) -> Iterator[None]:
    """A module left in training mode would drop features and update its BatchNorm on test images."""
    training = (
        [module for module in classifier.modules() if module.training] if isinstance(classifier, nn.Module) else []
    )
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
