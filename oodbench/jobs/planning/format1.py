"""Recognising the jobs of a format 1 folder, whose ids were computed differently, so that none is done again.

Such a job keeps its folder and id. It gains the files of the rows that it now belongs to, and `adopted`:
format 1 did not hash hub weights or a plug-in's imports, so these count as they are at that first launch.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from oodbench.core import layout
from oodbench.core.files import read_json
from oodbench.core.hashing import digest, files_checksum
from oodbench.core.plugins import file_version
from oodbench.dsi.options import Options
from oodbench.dsi.settings import Variant
from oodbench.jobs.graph import Labels
from oodbench.jobs.planning.row_plan import RowPlan, as_labels
from oodbench.networks.weights import needs_quick_gelu
from oodbench.results.imported import EXPECTED, Imported, job_spec, picked_by, relabelled
from oodbench.results.markers import read_marker
from oodbench.results.posthoc import Applied, read_all_applied
from oodbench.results.protocol import NETWORK_HPARAMS, Protocol
from oodbench.results.recipes import PosthocRow, Row, RuleSettings
from oodbench.results.records import Run, parse_protocol
from oodbench.results.rules import RULES
from oodbench.training.spec import TrainSpec

_ADOPTED = "adopted.json"
_SHARED_HPARAMS = {*NETWORK_HPARAMS, "resnet_dropout", "lr", "weight_decay", "batch_size"}
_RUN_KEYS = {"algorithm", "hparams_seed", "trial_seed", "seed", "train_envs", "test_envs", "auxiliary"}
_DENOISER_KEYS = {
    *("kind", "image_size", "steps", "lr", "batch_size", "accumulation", "warmup_steps", "ema_decay", "max_time"),
    *("snr_gamma", "pretrained", "preset", "widths", "layers_per_block", "attention", "schedule_steps", "prediction"),
    "lora_rank",
}


class Format1:
    def __init__(self, root: Path | None, finished_runs: Callable[[], list[Run]], own_id: str | None) -> None:
        self._root, self._finished_runs = root or Path(), finished_runs
        self._names = {own_id} if own_id else set(os.listdir(root)) if root else set()
        self._was_launched = root is not None and (root / EXPECTED).exists()
        self._protocols: dict[str, Protocol] = {}
        self.adopted: dict[str, Labels] = defaultdict(dict)
        """Files to add, by job key."""

    def run_id(self, new_id: str, row_plan: RowPlan, spec: TrainSpec) -> str:
        """The id under which this run is in the folder."""
        if not self._names or new_id in self._names or spec.revision > 1 or _had_wrong_activation(spec.hparams):
            return new_id
        shared, changed = row_plan.plan.dataset.hparams, row_plan.search.without_defaults(spec.hparams)
        hparams = {n: v for n, v in spec.hparams.items() if n in _SHARED_HPARAMS or n not in shared or n in changed}
        values = spec.model_dump(include={*_RUN_KEYS, "score_training_splits"})
        values |= {"code": file_version(row_plan.kind), "hparams": hparams}
        for keep in ("all", "selectable", "none"):
            old_id = digest("train", self._protocol(spec.protocol).key, values | {"keep": keep})
            if old_id in self._names and self._adopt(old_id, [spec.code, spec.weights]):
                return old_id
        return new_id

    def runs_of(self, row_plan: RowPlan, row: Row) -> list[Run]:
        """The finished runs that format 1 made from this recipe, whether or not this launch names them."""
        if not self._was_launched or row.recipe.revision > 1 or row.recipe.score_training_splits or row.recipe.pruning:
            return []
        search, sweep = row_plan.search, row_plan.plan.sweep
        searched = {name: own.model_dump() for name, own in search.searched.items()}
        identity = digest(file_version(row_plan.kind), search.fixed, search.grid, searched, sweep.repeats, sweep.seed)
        found = []
        for run in self._runs_by_search.get((row.recipe.algorithm, identity), ()):
            weights = row_plan.plan.weights(run.hparams["backbone"], run.hparams["pretrained"])
            is_alike = (
                run.protocol.key == self._protocol(row_plan.protocol(run.hparams)).key
                and row_plan.row(run.hparams, run.slot.n_training)[0].key == row.key
            )
            if is_alike and not _had_wrong_activation(run.hparams) and self._adopt(run.id, [row_plan.code, weights]):
                self.adopted[run.id] |= as_labels(row)
                found.append(run)
        return found

    def fit_id(
        self, new_id: str, spec: dict[str, Any], variant: Variant, images: list[Any], weights: str | None
    ) -> str:
        """The id under which this denoiser is in the folder."""
        if "diffusion" not in self._names or (self._root / layout.job_key("diffusion", new_id)).exists():
            return new_id
        changed = variant.denoiser.model_dump(exclude_defaults=True, exclude={"gradient_checkpointing"})
        settings = variant.denoiser.model_dump(include=_DENOISER_KEYS) | changed
        if (pretrained := settings.get("pretrained")) and Path(pretrained).expanduser().is_dir():
            settings["pretrained"] = _model_checksum(Path(pretrained).expanduser())
        old_id = digest("diffusion", spec, settings, images)
        key = layout.job_key("diffusion", old_id)
        return old_id if (self._root / key).exists() and self._adopt(key, [weights]) else new_id

    @property
    def has_dsi(self) -> bool:
        return bool(self._dsi_results)

    def adopt_dsi(self, row: PosthocRow, variant: Variant) -> list[Applied]:
        """The finished DSI results that format 1 made with these settings, for any algorithm, target and trial."""
        found = []
        for applied, protocol, options in self._dsi_results:
            key = layout.job_key("dsi", applied.folder.name)
            is_alike = protocol == row.protocol and _dsi_settings(options.variant) == _dsi_settings(variant)
            if is_alike and self._adopt(key, [row.recipe]):
                self.adopted[key] |= as_labels(row)
                found.append(applied)
        return found

    def dsi_serves(
        self, applied: Applied, rule: str, target: int | None, runs: Sequence[str], settings: RuleSettings
    ) -> bool:
        """Whether it was chosen as a new job would choose, among these runs, none of which was redone since."""
        selection = self._root / job_spec(applied.folder)["selection"]
        if picked_by(applied) and rule != "oracle":
            return False
        if rule not in applied.rules or applied.target != target or not (selection / layout.JOB).exists():
            return False
        job, markers = read_json(selection / layout.JOB), [read_marker(self._root / key) for key in runs]
        others, earlier = set(job["needs"]) - set(runs), RuleSettings(**job["spec"]["settings"])
        return (
            set(runs) <= set(job["needs"])
            and all(job_spec(self._root / key).get("auxiliary") for key in others)
            and all(marker and not marker.stamp for marker in markers)
            and all(getattr(earlier, name) == getattr(settings, name) for name in ("metric", *RULES[rule].settings))
        )

    @cached_property
    def _runs_by_search(self) -> dict[tuple[str, str | None], list[Run]]:
        imported, runs = Imported(self._root), defaultdict(list)
        for run in self._finished_runs():
            if run.format_version == 1:
                runs[run.algorithm, imported.row_of(run).recipe.imported].append(run)
        return runs

    @cached_property
    def _dsi_results(self) -> list[tuple[Applied, str, Options]]:
        found = read_all_applied(self._root)[0] if self._was_launched else []
        results = []
        for applied in found:
            if applied.format_version == 1 and (spec := job_spec(applied.folder)) and _is_done(applied.folder):
                protocol = parse_protocol(spec["protocol"])
                results.append((relabelled(applied, protocol), protocol.table_key, Options.of_job(applied.folder)))
        return results

    def _adopt(self, key: str, unhashed: list[str | None]) -> bool:
        """False if the job was adopted before, when its code or weights were others."""
        path, values = self._root / key / _ADOPTED, {"code_and_weights": unhashed}
        if path.exists() and read_json(path) != values:
            return False
        self.adopted[key][_ADOPTED] = values
        return True

    def _protocol(self, protocol: Protocol) -> Protocol:
        """Format 1 put the checksum of a backbone's folder there."""
        backbone = protocol.network["backbone"]
        if not backbone.startswith("local-dir:"):
            return protocol
        if protocol.key not in self._protocols:
            network = protocol.network | {"weights": _model_checksum(Path(backbone.removeprefix("local-dir:")))}
            self._protocols[protocol.key] = Protocol.parse(protocol.model_dump() | {"network": network})
        return self._protocols[protocol.key]


def _had_wrong_activation(hparams: dict[str, Any]) -> bool:
    """Format 1 built OpenAI's CLIP with GELU."""
    return needs_quick_gelu(hparams["backbone"])


def _is_done(folder: Path) -> bool:
    marker = read_marker(folder)
    return marker is not None and marker.state == "done"


def _dsi_settings(variant: Variant) -> dict[str, Any]:
    return variant.model_dump(
        exclude={"shards": True, "transfer_batch_size": True, "denoiser": {"gradient_checkpointing"}}
    )


def _model_checksum(folder: Path) -> str:
    files = (path for path in folder.rglob("*") if path.suffix in (".json", ".safetensors", ".bin", ".pth"))
    return files_checksum({path.relative_to(folder).as_posix(): path for path in files})
