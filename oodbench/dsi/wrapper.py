"""DSI around any classifier and any translators."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from oodbench.core.errors import UserError
from oodbench.core.plugins import load_plugins
from oodbench.datasets.reading.depth import FULL_DEPTH
from oodbench.dsi.cascade import Prediction, cascade
from oodbench.dsi.gate import Errors, Translate, is_atypical, reconstruction_errors
from oodbench.dsi.settings import Cascade
from oodbench.results.choosing import Choice, Query, choose

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


class DSI:
    """`classifier` maps a batch to logits. A translator maps a batch and a start time to a like batch.

    Oodbench's own translators and `predict_folder` use [n, channels, side, side] in [0, 1], so any
    normalisation belongs inside the classifier. The other keywords are those of `Cascade`.

    `calibration` is what `calibrate` measures. `aligned` gives, by source name and start time, what
    classifies those transfers in the classifier's place. `bit_depth` is what 16-bit files really hold.
    """

    def __init__(
        self,
        classifier: Callable[[Tensor], Tensor],
        translators: Mapping[str, Translate] | Sequence[Translate] = (),
        *,
        classes: Sequence[str] | None = None,
        image_size: int = 224,
        bit_depth: int = FULL_DEPTH,
        calibration: Errors | None = None,
        aligned: Mapping[tuple[str, float], Callable[[Tensor], Tensor]] | None = None,
        **setting: Any,
    ) -> None:
        self.calibration, self.aligned = dict(calibration or {}), dict(aligned or {})
        self.classifier, self.classes, self.image_size = classifier, classes, image_size
        self.bit_depth = bit_depth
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
        selection: str | None = None,
        dataset: str | None = None,
        algorithm: str | None = None,
        row: str | None = None,
        test_domain: int | str | None = None,
        train_domain: int | str | None = None,
        trial_seed: int = 0,
        plugins: Sequence[str | Path] = (),
    ) -> DSI:
        """The model behind one cell of a sweep's table; with `dsi`, also that variant's denoisers and setting."""
        load_plugins(plugins)
        query = Query(dsi, selection, dataset, algorithm, row, test_domain, train_domain, trial_seed)
        return cls.from_choice(choose(Path(input_dir), query))

    @classmethod
    def from_choice(cls, choice: Choice) -> DSI:
        from oodbench.dsi.selected import load_selected

        return cls(**load_selected(choice))

    @torch.no_grad()
    def calibrate(self, source_images: Tensor) -> DSI:
        """Set the reconstruction gate by source images that the translators were not fitted to."""
        if not (self.translators and len(source_images)):
            raise UserError("calibrating the gate takes a translator and some source images")
        time = self.setting.start_times[0]
        self.calibration[time] = reconstruction_errors(self.translators.values(), source_images, time)
        return self

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Prediction:
        names = list(self.translators)
        latest = {names[source]: images.clone() for source in self.setting.source_indices(names)}

        def transferred(start_time: float, source: int, rows: Tensor) -> Tensor:
            moved = self.translators[names[source]](images[rows], start_time)
            latest[names[source]][rows] = moved.to(images)
            if self.aligned and (names[source], start_time) not in self.aligned:
                raise UserError(f"no head was aligned for {names[source]} at start time {start_time}")
            return _classify(self.aligned[names[source], start_time] if self.aligned else self.classifier, moved)

        original = _classify(self.classifier, images)
        outcome = cascade(original, transferred, self.setting, names, self._atypical(images))
        return Prediction(outcome.logits.argmax(dim=1), outcome.confidences, outcome.logits, outcome.levels, latest)

    def predict_folder(self, images: str | Path, transfers_dir: str | Path | None = None) -> pd.DataFrame:
        """Each picture's path, label, confidence, level and class probabilities; optionally saves the transfers."""
        from oodbench.dsi.pictures import predict_pictures

        destination = Path(transfers_dir) if transfers_dir else None
        frame = predict_pictures(
            self, self.classes, self.image_size, Path(images), destination, bit_depth=self.bit_depth
        )
        if self.translators and not frame["level"].any():
            log.warning("DSI transferred nothing, so these are the classifier's own predictions: %s", self._why_idle())
        return frame

    def _atypical(self, images: Tensor) -> Tensor | None:
        if (time := self.setting.gate_time(list(self.translators))) is None:
            return None
        if time not in self.calibration:
            raise UserError(f"the reconstruction gate is not calibrated at start time {time}; call calibrate(images)")
        errors = reconstruction_errors(self.translators.values(), images, time)
        return is_atypical(errors, self.calibration[time], self.setting.gate_quantile)

    def _why_idle(self) -> str:
        if not self.setting.source_indices(list(self.translators)):
            return "no source model is among its members"
        if self.setting.gate == "reconstruction":
            return "the source models found no picture atypical"
        return f"every picture's confidence was above the threshold, {self.setting.threshold:g}"


def _classify(classifier: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    weight = next(classifier.parameters(), None) if isinstance(classifier, nn.Module) else None
    with _evaluating(classifier):
        return classifier(images if weight is None else images.to(weight)).cpu()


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
