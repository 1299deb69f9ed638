"""The training curves of the runs that a rule picked in one cell."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from oodbench.reports.cells import Outcome
from oodbench.reports.figures.charts import GREY, Chart, Panels, Pen, Series, Style, spans_decades
from oodbench.results.metrics import METRICS
from oodbench.results.predictions import Unavailable
from oodbench.results.records import Part, Run
from oodbench.results.scores import run_value

MAX_TRIALS = 5
_MAX_LOGGED = 12
_MAX_ELEMENTS = 8
_NOT_CURVES = re.compile(
    r"step|epoch|step_time|mem_gb|env\d+_(in|out)_acc|variation(_delta|_corrected)?|informative_features"
    r"|swad_(first|last)_step|format_version|run_id"
)
_ELEMENT = re.compile(r"(_\d+)+$")


def training_curves(outcomes: Mapping[int, Outcome], with_test: bool) -> Panels:
    """`outcomes` are by trial."""
    shown = dict(list(outcomes.items())[:MAX_TRIALS])
    legend = {f"trial {trial}": Pen(colour) for colour, trial in enumerate(shown)}
    notes = [f"The first {MAX_TRIALS} of {len(outcomes)} trials."] * (len(outcomes) > MAX_TRIALS)
    own, charts = list(shown.values()), []
    for metric in dict.fromkeys([own[0].group.rule_settings.metric, "accuracy"]):
        series = []
        for colour, outcome in enumerate(own):
            run = outcome.pick.run
            steps = [checkpoint.step for checkpoint in run.checkpoints]
            for name, style, envs, part in _splits(outcome, with_test):
                with suppress(Unavailable):
                    values = [METRICS[metric].scale * run_value(metric, run, c, envs, part) for c in run.checkpoints]
                    if not all(map(math.isnan, values)):
                        picked = values[steps.index(step := outcome.pick.checkpoint.step)]
                        series += [Series(Pen(colour, style), steps, values)]
                        series += [Series(Pen(colour, "halos"), [step], [picked])]
                        legend[name] = Pen(GREY, style)
        charts += [Chart(METRICS[metric].description + ", %" * METRICS[metric].percent, "step", series)] * bool(series)
    logged = _logged_charts([outcome.pick.run for outcome in own])
    if len(logged) > _MAX_LOGGED:
        notes.append(f"The first {_MAX_LOGGED} of {len(logged)} logged values.")
    return Panels(charts + logged[:_MAX_LOGGED], legend | {"picked": Pen(GREY, "halos")}, notes)


def _splits(outcome: Outcome, with_test: bool) -> Iterator[tuple[str, Style, list[int], Part]]:
    run, target = outcome.pick.run, outcome.group.target
    yield "validation", "solid", list(run.slot.train_envs), "out"
    if run.protocol.validating_envs:
        yield "validation domain", "dotted", run.protocol.validating_envs, "out"
    if with_test and target is not None:
        yield "test", "dashed", [target], "in"


def _logged_charts(runs: list[Run]) -> list[Chart]:
    """One for each logged name. A vector's elements, such as `risks_0` and `risks_1`, share theirs."""
    keys_by_name = defaultdict(list)
    for key in dict.fromkeys(key for run in runs for checkpoint in run.checkpoints for key in checkpoint.values):
        if not _NOT_CURVES.fullmatch(key):
            keys_by_name[_ELEMENT.sub("", key)].append(key)
    charts = []
    for name, keys in sorted(keys_by_name.items(), key=lambda pair: pair[0] != "loss"):
        series = [
            Series(
                Pen(colour), [c.step for c in run.checkpoints], [_number(c.values.get(key)) for c in run.checkpoints]
            )
            for colour, run in enumerate(runs)
            for key in keys[:_MAX_ELEMENTS]
        ]
        if values := [value for one in series for value in one.y if not math.isnan(value)]:
            count = f"{_MAX_ELEMENTS} of " * (len(keys) > _MAX_ELEMENTS) + str(len(keys))
            label = keys[0] if len(keys) == 1 else f"{name} ({count} elements)"
            charts.append(Chart(label, "step", series, log_y=spans_decades(values)))
    return charts


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan
