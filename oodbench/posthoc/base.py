"""What a post-hoc method is: a function from trained models and unlabelled images to logits."""

import gc
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from oodbench.compute.clock import device_name
from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.core.hashing import digest
from oodbench.core.plugins import code_version
from oodbench.core.registry import Registry
from oodbench.core.settings import Settings
from oodbench.dsi.settings import MAX_SETTINGS
from oodbench.hparams import Hparams
from oodbench.networks import has_frozen_backbone
from oodbench.posthoc.images import PLAIN, Outputs, Source, View
from oodbench.posthoc.images import Images as Images
from oodbench.posthoc.passes import Passes, infer
from oodbench.posthoc.stopwatch import Stopwatch
from oodbench.results.posthoc import Member, Sees, Takes

if TYPE_CHECKING:
    from oodbench.training.combined import Network
    from oodbench.training.models import Classifier

type Fitted = dict[str, torch.Tensor]
_LARGE_CHECKPOINT = 2**24


class Method:
    """Most methods state their `Setting` and write `logits`."""

    Setting: ClassVar[type[Settings]] = Settings
    """The keys of its table in a sweep file. Each may instead be listed under `choose`."""
    takes: ClassVar[Takes] = "picked"
    sees: ClassVar[Sees] = "image"
    revision: ClassVar[int] = 1
    """Raise it when a built-in method's results change, so that finished jobs are redone."""
    stage: ClassVar[str] = "posthoc"

    def __init__(self, root: Path, members: Sequence[Member], options: Mapping[str, Any]) -> None:
        self.root, self.members, self.options = root, members, options
        self.stopwatch = Stopwatch()
        self.passes: Passes | None = None
        """A job's cache."""
        self.fits: dict[str, Fitted] = {}
        """What `fit` returned, by the setting's JSON."""

    @classmethod
    def settings(cls, options: Mapping[str, Any], where: str = "") -> Sequence[Settings]:
        """Every combination to try."""
        fixed, choose = {key: value for key, value in options.items() if key != "choose"}, options.get("choose", {})
        if not isinstance(choose, dict) or not all(isinstance(values, list) and values for values in choose.values()):
            raise UserError(f"{where}.choose: should give a list of values for each setting")
        if both := fixed.keys() & choose.keys():
            raise UserError(f"{where}: {min(both)} is both fixed and under choose")
        if math.prod(map(len, choose.values())) > MAX_SETTINGS:
            raise UserError(f"{where}.choose: at most {MAX_SETTINGS} settings can be tried")
        points = (dict(zip(choose, values, strict=True)) for values in product(*choose.values()))
        return list({repr(own): own for own in (cls.Setting.parse(fixed | point, where) for point in points)}.values())

    @classmethod
    def check(cls, setting: Any, algorithm: str, draws: Sequence[Hparams]) -> None:
        """Refuse, at planning time, a row that the method cannot apply to. `draws` are those of one cell."""

    def fit(self, setting: Any, source: Source) -> Fitted:
        """Whatever the method takes from the training domains. It is saved, so that `predict` needs no dataset."""
        return {}

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        """[image, class], in the order of `images`. Nothing that it learns from them may outlast the call."""
        raise NotImplementedError

    def network(self, setting: Any) -> Network:
        """The same function as one module, for `export`."""
        raise UserError(f"{self.name()} does not give a fixed network")

    def figures(self, images: Sequence[Images], setting: Any) -> dict[str, Any]:
        """Further fields of `Scores` for these images, whose logits have been asked for."""
        return {}

    def timed_on(self) -> str | None:
        return device_name()

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Further keys for the job's record, and for its entry in `models`."""
        return {}, {}

    @classmethod
    def name(cls) -> str:
        return str(vars(cls).get("registry_name", cls.__name__))

    def fitted(self, setting: Settings) -> Fitted:
        return self.fits[setting.model_dump_json()]

    def load(self, member: Member) -> Classifier:
        """A fresh copy, which the method may change."""
        from oodbench.training.models import Classifier

        with self.stopwatch.paused():
            self._make_room()
            return Classifier(member.checkpoint(self.root))

    def copy(self, merged: bool = True) -> Classifier:
        """Of the picked model, to change. `merged` makes a frozen backbone or LoRA ordinary layers of it."""
        with self.stopwatch.paused():
            self._make_room(surely=merged and has_frozen_backbone(self.model.blueprint.hparams))
            return self.model.merged() if merged else deepcopy(self.model)

    def _make_room(self, surely: bool = False) -> None:
        """Networks refer to themselves, so dropped ones would pile up. Small ones are not worth a collection."""
        path = self.members[0].checkpoint(self.root)
        if surely or (path.exists() and path.stat().st_size > _LARGE_CHECKPOINT):
            gc.collect()

    @cached_property
    def model(self) -> Classifier:
        """The model that the rule picked. All calls share it, so leave it unchanged."""
        return self.load(self.members[0])

    def outputs(self, images: Images, view: View = PLAIN, member: Member | None = None) -> Outputs:
        """The picked model's, or another member's. They are computed once and shared."""
        member = member or self.members[0]
        return self._outputs(self.model if member == self.members[0] else self.load(member), member, images, view)

    def outputs_of(self, model: Classifier, images: Images) -> Outputs:
        """Those of a changed copy. If its backbone was frozen in training, that must be unchanged."""
        return self._outputs(model, None, images, PLAIN)

    def _outputs(self, model: Classifier, member: Member | None, images: Images, view: View) -> Outputs:
        if self.passes is None or images.portion is None:
            return infer(model, images, view)
        if view is not PLAIN:
            view = view._replace(name=digest(self.name(), self.revision, code_version(type(self)), view.name))
        return self.passes.outputs(model, member, images, view)

    def plain_logits(self, images: Images) -> torch.Tensor:
        """The picked model's own, which the method's are compared with."""
        return self.outputs(images).logits


METHODS: Registry[Method] = Registry("post-hoc method")
