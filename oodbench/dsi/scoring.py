"""Running the cascade on stored logits. No denoiser or classifier runs here."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch

from oodbench.core import layout
from oodbench.core.errors import UserError, unknown
from oodbench.core.files import read_json
from oodbench.dsi.cascade import Outcome, cascade
from oodbench.dsi.gate import load_calibration
from oodbench.dsi.logit_blocks import LogitBlock
from oodbench.dsi.options import Options
from oodbench.dsi.rates import CALL, PASS, read_rates
from oodbench.dsi.settings import Cascade
from oodbench.results.posthoc import Applied, read_applied
from oodbench.results.tally import tally

_DOMAINS_IN_MEMORY = 64


class StoredLogits:
    """One classifier's. Images go by the name of their portion, such as `test-2`."""

    def __init__(self, options: Options, folders: Sequence[Path]) -> None:
        self.options, self.folders = options, folders
        self.blocks = lru_cache(_DOMAINS_IN_MEMORY)(self._read_blocks)
        self._calibration = cache(lambda: load_calibration(folders[0]))
        self._levels: dict[tuple[str, str], torch.Tensor] = {}
        timed = read_rates(folders[0])
        # Shards may have run on several kinds of device.
        self.timed_on = max(timed, key=lambda device: len(timed[device]), default=None)
        self._rates = timed.get(self.timed_on or "", {})

    def paths(self, name: str) -> list[Path]:
        paths = (path for folder in self.folders for path in folder.glob(f"{name}-*.safetensors"))
        return sorted(paths, key=lambda path: int(path.stem.rpartition("-")[2]))

    def _read_blocks(self, name: str) -> list[LogitBlock]:
        blocks = [LogitBlock.load(path) for path in self.paths(name)]
        if not blocks:
            raise UserError(f"stored logits of the {name} images are missing; delete transfer/ and launch again")
        return blocks

    def outcome(self, name: str, setting: Cascade) -> Outcome:
        sources = self.options.names
        outcomes = [
            cascade(block.original, block.stored, setting, sources, block.atypical(setting, sources, self._calibration))
            for block in self.blocks(name)
        ]
        joined = Outcome(*map(torch.cat, zip(*outcomes, strict=True)))
        self._levels[name, repr(setting)] = torch.bincount(joined.levels, minlength=len(setting.start_times) + 1)
        return joined

    def cost(self, names: Sequence[str], setting: Cascade) -> dict[str, Any]:
        """Of images whose `outcome` has been asked for."""
        sources, variant = self.options.names, self.options.variant
        stated = getattr(variant.denoiser, "schedule_steps", 1000)
        schedules = self.blocks(names[0])[0].schedule_steps or [stated] * len(sources)
        levels = self._ending_at(names, setting)
        calls = sum(
            sum(levels[level:]) * variant.sampler.calls(setting.start_times[level - 1], schedules[source])
            for level in setting.levels(sources)
            for source in setting.source_indices(sources)
        )
        gate_calls = len(sources) if setting.gate_time(sources) else 0
        return {
            "denoiser_calls": gate_calls + calls / sum(levels),
            "level_shares": [count / sum(levels) for count in levels],
        }

    def seconds(self, names: Sequence[str], setting: Cascade) -> dict[str, float]:
        """Per image, as if nothing were cached. Empty if the work was not timed."""
        sources, levels = self.options.names, self._ending_at(names, setting)
        transfers = len(setting.source_indices(sources)) * sum(sum(levels[level:]) for level in setting.levels(sources))
        calls, rates = self.cost(names, setting)["denoiser_calls"], self._rates
        if PASS not in rates or (calls and CALL not in rates):
            return {}
        total = (1 + transfers / sum(levels)) * rates[PASS] + calls * rates.get(CALL, 0)
        return {"seconds_per_image": total, "base_seconds_per_image": rates[PASS]}

    def _ending_at(self, names: Sequence[str], setting: Cascade) -> list[int]:
        """How many images ended at each level."""
        return torch.stack([self._levels[name, repr(setting)] for name in names]).sum(dim=0).tolist()


def explore(job_folder: str | Path, rule: str | None = None, part: str = "test", **setting: Any) -> dict[str, Any]:
    """Score another setting from a finished dsi job's logits. `rule` matters where a job served several."""
    folder = Path(job_folder).absolute()
    by_rule = {rule: applied for applied in read_applied(folder / layout.DSI_RESULTS) for rule in applied.rules}
    rule = rule or ("validation" if "validation" in by_rule else min(by_rule, default=""))
    if rule not in by_rule:
        raise unknown("rule of this job", rule, by_rule)
    stored = StoredLogits(Options.of_job(folder), _logit_folders(by_rule[rule]))
    chosen = Cascade.parse({**stored.options.settings()[0].model_dump(), **setting})
    chosen.check_members(stored.options.names)
    # The folder also holds the classifier's other test domains.
    target = by_rule[rule].target
    prefix = f"{part}-{target}" if part in ("test", "test_out") and target is not None else part
    names = sorted({path.stem.rpartition("-")[0] for path in stored.paths(prefix)}) or [part]
    blocks = [stored.blocks(name) for name in names]
    if sum(len(block.labels) for own in blocks for block in own) != blocks[0][0].part_size:
        raise UserError(f"stored logits of the {part} images are missing; delete transfer/ and launch again")
    labels = [torch.cat([block.labels for block in own]).numpy() for own in blocks]
    plain = [torch.cat([block.original for block in own]).numpy() for own in blocks]
    logits = [stored.outcome(name, chosen).logits.numpy() for name in names]
    return tally(labels, plain, logits, in_full=part == "test") | stored.cost(names, chosen)


def _logit_folders(applied: Applied) -> list[Path]:
    root, model = applied.folder.parents[1], applied.members[0]
    if applied.format_version > 1:
        return [root / applied.entry["logits"]]
    shards = read_json(applied.folder / layout.JOB)["needs"]
    return [root / shard / f"{model.run_id}-step{model.step}" for shard in shards]
