"""What a sweep's transfer and dsi jobs are told."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from oodbench.core import layout
from oodbench.core.files import read_json
from oodbench.dsi.settings import Cascade, Variant
from oodbench.results.rules import tuning_part


class Model(NamedTuple):
    run_id: str
    step: int
    rules: list[str]


class DSISpec:
    def __init__(self, values: dict[str, Any], root: Path) -> None:
        self.values, self.root = values, root
        self.variant = Variant.parse(values["variant"])
        self.source_ids: dict[str, str] = dict(values["sources"])
        self.sources = list(self.source_ids)
        self.settings: list[Cascade] = self.variant.settings(self.sources)

    @cached_property
    def models(self) -> list[Model]:
        """The selected checkpoints. Rules often agree, and then share the work."""
        rules: dict[tuple[str, int], list[str]] = {}
        for rule, pick in read_json(self.root / self.values["selection"] / layout.SELECTION)["picks"].items():
            rules.setdefault((pick["run_id"], pick["step"]), []).append(rule)
        return [Model(run_id, step, own) for (run_id, step), own in rules.items()]

    def parts(self, model: Model) -> list[str]:
        """The data that this model is scored on: the test images, and what its rules may tune on."""
        return ["test", *sorted({tuning_part(rule) for rule in model.rules} & set(self.values["tuning_parts"]))]

    def model_folders(self) -> dict[str, str]:
        return {
            name: self.variant.models.get(name) or str(self.root / layout.job_key("diffusion", job_id) / layout.MODEL)
            for name, job_id in self.source_ids.items()
        }
