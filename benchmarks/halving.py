"""What successive halving would have saved and cost, replayed on the records of whole searches."""

import argparse
from pathlib import Path
from statistics import fmean, stdev

from scipy import stats

from benchmarks.timing import print_row
from oodbench.results.collection import Collection, Group
from oodbench.results.halving import halve
from oodbench.results.rules import candidates, select
from oodbench.training.spec import algorithm_class


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="of finished sweeps without pruning")
    parser.add_argument("--selection", default="validation")
    arguments = parser.parse_args()
    print_row("Search", "Cells × trials", "Fewer steps", "Whole", "Pruned", "Difference, 95% interval", "Same pick")
    print_row(*["---"] * 7)
    for folder in arguments.folders:
        groups = Collection.read(folder).groups
        if any(group.missing for group in groups):
            raise SystemExit(f"{folder} is not finished")
        for label in dict.fromkeys(group.label for group in groups):
            own = [group for group in groups if group.label == label]
            all_steps, steps, whole, pruned, same = zip(
                *(_replay(group, arguments.selection) for group in own), strict=True
            )
            differences = [after - before for before, after in zip(whole, pruned, strict=True)]
            half_width = stats.t.ppf(0.975, len(own) - 1) * stdev(differences) / len(own) ** 0.5
            print_row(
                f"{label} on {own[0].protocol.dataset}",
                str(len(own)),
                f"{sum(all_steps) / sum(steps):.2f}x",
                f"{fmean(whole):.2f}",
                f"{fmean(pruned):.2f}",
                f"{fmean(differences):+.2f} ± {half_width:.2f}",
                str(sum(same)),
            )


def _replay(group: Group, rule: str) -> tuple[int, int, float, float, bool]:
    """The steps and the test accuracy without and with pruning, and whether the pick is the same."""
    runs = {run.id: run for run in group.runs}
    starts = {key: algorithm_class(run.algorithm).penalty_start(run.hparams) for key, run in runs.items()}
    protocol, target, settings = group.runs[0].protocol, group.target, group.rule_settings
    decision = halve(starts, protocol, [(rule, target)], settings, lambda keys, _: [runs[key] for key in keys])
    whole = group.pick(rule)
    pruned = select(candidates(rule, [runs[key] for key in decision.survivors], target, settings))
    assert whole and pruned and protocol.steps and target is not None
    steps = len(decision.survivors) * protocol.steps + sum(step + 1 for step in decision.pruned.values())
    before, after = (100 * pick.checkpoint.accuracy(target, "in") for pick in (whole, pruned))
    return len(runs) * protocol.steps, steps, before, after, whole[:2] == pruned[:2]


if __name__ == "__main__":
    main()
