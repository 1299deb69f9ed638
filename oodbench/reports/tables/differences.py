"""Tables of paired differences: from a baseline, and of each post-hoc method from the model alone."""

from statistics import fmean

from oodbench.reports.cells import Column
from oodbench.reports.comparisons import Difference
from oodbench.reports.tables import captions
from oodbench.reports.tables.accuracy import title
from oodbench.reports.tables.estimates import INCOMPLETE, MISSING, gain_entries, written_difference
from oodbench.reports.tables.table import Table
from oodbench.reports.view import Line, View
from oodbench.results.metrics import METRICS


def baseline_table(view: View) -> Table | None:
    """With one column, the main table's last column says it all."""
    sheet, lines = view.sheet, [line for line in view.lines if line != (view.baseline, None)]
    if view.baseline is None or not lines or len(sheet.columns) == 1:
        return None
    columns: list[Column | None] = [*sheet.columns, None]
    differences = {line: [view.against_baseline(line, column) for column in columns] for line in lines}
    intervals = captions.describe_intervals(one for own in differences.values() for one in own)
    caption = _caption(view, f"Each line's difference from the baseline, {view.baseline}", intervals)
    table = Table(
        f"{title(view)}, against {view.baseline}", caption, ["Algorithm", *map(sheet.label, sheet.columns), "Avg"]
    )
    for line, own in differences.items():
        table.add(captions.line_label(view, line), *(written_difference(one, view.metric) for one in own))
    return _explained(table)


def posthoc_table(view: View) -> Table | None:
    sign, lines = METRICS[view.metric].sign, [line for line in view.lines if line.variant]
    if not lines:
        return None
    gains = [view.gain(line, Line(line.row)) for line in lines]
    subject = f"Each method's {'gain' if sign > 0 else 'decrease'} from the picked model alone"
    subject += ", averaged over the test domains" * (len(view.sheet.columns) > 1)
    remarks = [*captions.describe_intervals(gains), "A method helps only if its whole interval is above zero."]
    remarks += ["Two trials give very wide intervals."] * (len(view.sheet.trials) == 2)
    caption = _caption(view, subject, remarks + _timing(view, lines))
    header = ["Method", "Gain", "95% interval", "ms per image", "Model alone, ms", "Verdict"]
    table = Table(f"{title(view)}, post-hoc methods", caption, header)
    for line, gain in zip(lines, gains, strict=True):
        costs = (_cost(view, line, field) for field in ("seconds_per_image", "base_seconds_per_image"))
        table.add(captions.line_label(view, line), *gain_entries(gain, view.metric), *costs, _verdict(gain))
    return _explained(table)


def _caption(view: View, subject: str, remarks: list[str]) -> str:
    figures = f"{subject}, in {captions.describe_metric(view.metric)} on {captions.scored_images(view.sheet)}."
    return " ".join([figures, *remarks, f"Selected by {captions.describe_rule(view.sheet, view.rule)}."])


def _explained(table: Table) -> Table:
    if any(row[0].text.endswith(captions.UNLABELLED) for row in table.rows):
        table.notes.append(f"{captions.UNLABELLED} saw unlabelled test images.")
    if any(INCOMPLETE in entry.text or entry.text == MISSING for row in table.rows for entry in row[1:]):
        table.notes.append(f"{MISSING} and {INCOMPLETE}: runs are missing.")
    table.notes.append("The main table's notes apply.")
    return table


def _timing(view: View, lines: list[Line]) -> list[str]:
    devices = {own.applied.timed_on for line in lines for own in view.outcomes(line) if own.applied}
    named = sorted("one CPU core" if device == "cpu" else device for device in devices if device)
    mixed = ", so they are not all comparable" * (len(named) > 1)
    return [f"Times are on {' or '.join(named)}{mixed}."] * bool(named)


def _cost(view: View, line: Line, field: str) -> str:
    seconds = [outcome.tried and getattr(outcome.tried.test, field) for outcome in view.outcomes(line)]
    known = [own for own in seconds if own is not None]
    if not known or len(known) < len(seconds):
        return "not recorded"
    milliseconds = 1000 * fmean(known)
    return f"{milliseconds:,.0f}" if milliseconds >= 10 else "< 0.001" if milliseconds < 1e-3 else f"{milliseconds:.2g}"


def _verdict(gain: Difference | None) -> str:
    if gain is None:
        return "no result"
    if gain.limits is None or gain.includes_zero:
        return "no clear gain" if gain.mean > 1e-9 else "does not help"
    return "helps" if gain.mean > 0 else "hurts"
