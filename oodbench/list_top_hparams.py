"""List one cell's hyperparameter draws, the best first, with the flags and layout of DomainBed's script."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from oodbench import cli
from oodbench.core.errors import unknown
from oodbench.core.wording import counted
from oodbench.reports import Report
from oodbench.reports.tables.captions import describe_rule
from oodbench.reports.tables.draws import ranked_draws
from oodbench.reports.view import View
from oodbench.results.collection import Group
from oodbench.results.rules.leave_one_out import draw_of


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(prog="python -m oodbench.list_top_hparams", description=__doc__)
    add = parser.add_argument
    add("--input_dir", type=Path, required=True)
    add("--dataset", required=True)
    add("--algorithm", required=True, help="or the label of a row")
    add("--test_env", type=cli.domain, required=True, help="a number or a name")
    add("--plugin", action="extend", nargs="+", default=[], metavar="FILE.py", help="for a rule or metric of your own")
    arguments = parser.parse(argv)
    report = Report(arguments.input_dir, plugins=arguments.plugin)
    groups = _cell(report.collection.groups, arguments.dataset, arguments.algorithm, arguments.test_env)
    print("Total records:", sum(len(run.checkpoints) for run in report.collection.runs))
    for view in report.views:
        if own := [group for group in groups if any(group is other for other in view.sheet.groups)]:
            print(f"Model selection: {describe_rule(view.sheet, view.rule)}")
            for group in own:
                print(
                    *_listing(view, group, is_alone=len(groups) == len({g.place.trial_seed for g in groups})), sep="\n"
                )
    return 0


def _cell(groups: list[Group], dataset: str, algorithm: str, test_env: int | str) -> list[Group]:
    def narrowed(kind: str, wanted: int | str, names: Callable[[Group], set[int | str]]) -> list[Group]:
        if found := [group for group in groups if wanted in names(group)]:
            return found
        raise unknown(kind, wanted, {str(name) for group in groups for name in names(group)})

    groups = narrowed("dataset", dataset, lambda group: {group.protocol.dataset})
    groups = narrowed("algorithm", algorithm, lambda group: {group.label, group.row.recipe.algorithm})
    return narrowed(
        "test_env", test_env, lambda g: set() if g.target is None else {g.target, g.protocol.domains[g.target]}
    )


def _listing(view: View, group: Group, is_alone: bool) -> Iterator[str]:
    which = f" ({view.sheet.title}, {group.label}, trained on {', '.join(group.train_domains)})"
    yield f"trial_seed: {group.place.trial_seed}" + which * (not is_alone)
    if group.missing:
        yield f"\twithout {counted(len(group.missing), 'unfinished run')}"
    keys = [name.replace("accuracy", "acc") for name in (f"val_{group.rule_settings.metric}", f"test_{view.metric}")]
    for pick, score, test in ranked_draws(group, view.rule, view.metric):
        yield f"\t{dict(zip([*keys, 'step'], [score, test, pick.checkpoint.step], strict=True))}"
        yield "\t\thparams:"
        yield from (f"\t\t\t{name}: {value}" for name, value in sorted(pick.run.hparams.items()))
        yield "\t\toutput_dirs:"
        runs = [run for run in group.runs if draw_of(run) == draw_of(pick.run)]
        yield from (f"\t\t\t{run.folder}" for run in sorted(runs, key=lambda run: run.slot.auxiliary))


if __name__ == "__main__":
    cli.run(main)
