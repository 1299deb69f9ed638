"""Scoring cascade settings from stored logits. No denoiser or classifier runs here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oodbench.core import layout
from oodbench.core.errors import UserError, unknown
from oodbench.core.files import read_json, write_json
from oodbench.dsi.cascade import cascade, levels_visited
from oodbench.dsi.logit_blocks import LogitBlock, model_folder
from oodbench.dsi.settings import Cascade
from oodbench.dsi.spec import DSISpec, Model
from oodbench.results.expected import slot_of


def write_results(values: dict[str, Any], shards: Sequence[str], root: Path, folder: Path) -> None:
    spec = DSISpec(values, root)
    models = []
    for model in spec.models:
        by_part = {part: score_part(spec, shards, model, part, spec.settings) for part in spec.parts(model)}
        results = [
            {"setting": setting.model_dump(), **{part: scores[at] for part, scores in by_part.items()}}
            for at, setting in enumerate(spec.settings)
        ]
        samples = model_folder(Path(shards[0]), model.run_id, model.step) / layout.SAMPLES
        models.append({**model._asdict(), "samples": samples.as_posix(), "results": results})
    record = {
        "format_version": layout.FORMAT_VERSION,
        "slot": slot_of(values),
        "target": values["target"],
        "variant": values["name"],
        "rules": values["rules"],
        "denoiser": spec.variant.denoiser.kind,
        "sampler": spec.variant.sampler.model_dump(),
        "sources": spec.sources,
        "classes": values["classes"],
        "models": models,
    }
    write_json(folder / layout.DSI_RESULTS, record)


def explore(job_folder: str | Path, rule: str = "validation", part: str = "test", **setting: Any) -> dict[str, Any]:
    """Score another setting from a finished dsi job's logits."""
    folder = Path(job_folder).absolute()
    job = read_json(folder / layout.JOB)
    spec = DSISpec(job["spec"], folder.parents[1])
    by_rule = {rule: model for model in spec.models for rule in model.rules}
    if rule not in by_rule:
        raise unknown("rule of this job", rule, by_rule)
    chosen = Cascade.parse({**spec.settings[0].model_dump(), **setting})
    chosen.check_members(spec.sources)
    return score_part(spec, job["needs"], by_rule[rule], part, [chosen])[0]


def score_part(
    spec: DSISpec, shards: Sequence[str], model: Model, part: str, settings: Sequence[Cascade]
) -> list[dict[str, Any]]:
    tallies = [_Tally(setting, spec) for setting in settings]
    for env, block in _blocks((model_folder(spec.root / shard, model.run_id, model.step) for shard in shards), part):
        for tally in tallies:
            tally.add(env, block)
    return [tally.summary(per_class=part == "test") for tally in tallies]


def _blocks(folders: Iterable[Path], part: str) -> Iterator[tuple[int, LogitBlock]]:
    seen, expected = 0, None
    for path in sorted(path for folder in folders for path in folder.glob(f"{part}-*.safetensors")):
        block = LogitBlock.load(path)
        seen, expected = seen + len(block.labels), block.part_size
        yield int(path.stem.split("-")[1]), block
    if seen != expected:
        raise UserError(
            f"stored logits of the {part} images are missing; delete the transfer job's folder and launch again"
        )


class _Tally:
    def __init__(self, setting: Cascade, spec: DSISpec) -> None:
        self._setting, self._spec = setting, spec
        self._images, self._correct = Counter[int](), Counter[int]()
        self._levels = torch.zeros(len(setting.start_times) + 1, dtype=torch.long)
        self._outcomes: Tensor = torch.zeros((), dtype=torch.long)
        """[class, whether the base method is right, whether DSI is]"""

    def add(self, env: int, block: LogitBlock) -> None:
        outcome = cascade(block.original, block.stored, self._setting, self._spec.sources)
        before, after = (logits.argmax(dim=1) == block.labels for logits in (block.original, outcome.logits))
        counts = torch.bincount(4 * block.labels + 2 * before + after, minlength=4 * block.original.shape[1])
        self._outcomes = self._outcomes + counts.view(-1, 2, 2)
        self._levels += torch.bincount(outcome.levels, minlength=len(self._levels))
        self._images[env] += len(after)
        self._correct[env] += int(after.sum())

    def summary(self, per_class: bool) -> dict[str, Any]:
        setting, sources, n = self._setting, self._spec.sources, self._images.total()
        calls = sum(
            int(self._levels[level:].sum()) * self._spec.variant.sampler.calls(setting.start_times[level - 1])
            for level in levels_visited(setting, sources)
        )
        summary = {
            # Domains weigh the same, as in validation accuracy.
            "accuracy": sum(self._correct[env] / self._images[env] for env in sorted(self._images)) / len(self._images),
            "denoiser_calls": calls * len(setting.source_indices(sources)) / n,
        }
        if not per_class:
            return summary
        wrong, right = self._outcomes.unbind(dim=1)
        return summary | {
            "images": n,
            "base_accuracy": int(right.sum()) / n,
            "level_shares": [count / n for count in self._levels.tolist()],
            "corrected": int(wrong[:, 1].sum()),
            "spoilt": int(right[:, 0].sum()),
            "preservation": _ratios(right),
            "correction": _ratios(wrong),
        }


def _ratios(counts: Tensor) -> list[float | None]:
    return [hit / (miss + hit) if miss + hit else None for miss, hit in counts.tolist()]
