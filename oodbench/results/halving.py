"""Successive halving over a cell's draws, as a pure function of their records so far.

Jamieson and Talwalkar, Non-stochastic Best Arm Identification and Hyperparameter Optimization, AISTATS 2016.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from oodbench.core import layout
from oodbench.core.files import read_json
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import Row, RuleSettings
from oodbench.results.records import Run
from oodbench.results.rules import RULES, best_of_each_run, candidates

RUNG_FRACTIONS = (1 / 8, 1 / 4, 1 / 2)


class Decision(NamedTuple):
    kept: dict[str, list[str]]
    """The ids of the runs that each judge kept, by the judge's name."""
    kept_blind: list[str]
    """Those of the judges that do not read the test domain. A rule that was no judge picks among these."""
    pruned: dict[str, int]
    """The step at which each run that no judge kept stops, by its id."""

    @classmethod
    def read(cls, folder: Path) -> Decision:
        stored = read_json(folder / layout.PRUNING)
        return cls(*(stored[name] for name in cls._fields))

    @property
    def survivors(self) -> set[str]:
        return set().union(*self.kept.values())

    def barred(self, rule: str, target: int | None) -> set[str]:
        """The draws that this rule may not pick. One that only the oracle kept would leak its test labels."""
        return {*self.survivors, *self.pruned} - set(self.kept.get(_judge_name(rule, target), self.kept_blind))


def _judge_name(rule: str, target: int | None) -> str:
    return rule if target is None else f"{rule}, env{target}"


def decisions_among(root: Path, keys: Iterable[str]) -> list[Decision]:
    """Those of the halving jobs among a job's inputs."""
    return [Decision.read(root / key) for key in keys if key.startswith(f"{layout.HALVING}/")]


def decisions_by_recipe(root: Path) -> dict[str, list[Decision]]:
    found, known_rows = defaultdict(list), dict[str, Row]()
    for path in root.glob(f"{layout.HALVING}/*/{layout.PRUNING}"):
        for recipe in {row.recipe.key for row in Row.read_all(path.parent, known_rows)}:
            found[recipe].append(Decision.read(path.parent))
    return found


def rungs(protocol: Protocol) -> list[int]:
    """The steps at which draws are compared: the last evaluation within each fraction of the run."""
    steps, interval = protocol.steps or 0, protocol.checkpoint_freq or 1
    evaluated = {int(fraction * steps) // interval * interval for fraction in RUNG_FRACTIONS}
    return sorted(step for step in evaluated if step >= max(1, protocol.first_checkpoint))


def halve(
    penalty_starts: Mapping[str, int],
    protocol: Protocol,
    judges: Sequence[tuple[str, int | None]],
    settings: RuleSettings,
    trained_to: Callable[[Collection[str], int], Sequence[Run]],
) -> Decision:
    """`trained_to` gives the records of these runs up to at least a step. `penalty_starts` is by run id.

    A judge is a rule and a test domain. Each keeps its better half, and a draw stops when none wants it.
    Records beyond a rung are ignored, so the outcome is the same however far a run had already got.
    """
    alive = {judge: set(penalty_starts) for judge in judges}
    pruned: dict[str, int] = {}
    for rung in rungs(protocol):
        running = sorted(set().union(*alive.values()))
        if len(running) == 1:
            break
        runs = [
            replace(run, checkpoints=[checkpoint for checkpoint in run.checkpoints if checkpoint.step <= rung])
            for run in trained_to(running, rung)
        ]
        # A penalty that would begin after the last step never does.
        early = {key for key, start in penalty_starts.items() if rung <= start < (protocol.steps or 0)}
        for (rule, target), own in alive.items():
            judged = [run for run in runs if run.id in own - early and run.checkpoints]
            ranked = best_of_each_run(candidates(rule, judged, target, settings))
            own -= {candidate.run.id for candidate in ranked[math.ceil(len(ranked) / 2) :]}
        pruned |= {key: rung for key in running if not any(key in own for own in alive.values())}
    blind = {key for (rule, _), own in alive.items() if RULES[rule].tunes_on != "test_out" for key in own}
    return Decision({_judge_name(*judge): sorted(own) for judge, own in alive.items()}, sorted(blind), pruned)
