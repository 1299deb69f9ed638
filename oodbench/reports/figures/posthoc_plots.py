"""What each post-hoc method gains, against what it costs."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from oodbench.reports.comparisons import Difference
from oodbench.reports.figures.plots import MAX_PANELS, Plot, colour, legend, panels, plain_log_ticks, the_first
from oodbench.reports.tables import captions
from oodbench.reports.tables.accuracy import title
from oodbench.reports.view import Line, View
from oodbench.results.metrics import METRICS

_MARKERS = "osD^vP"


def gain_plot(view: View) -> Iterator[Plot]:
    sheet, metric, variants = view.sheet, METRICS[view.metric], view.sheet.variants(view.rule)
    points: dict[str, list[tuple[Line, float, Difference]]] = defaultdict(list)
    untimed = []
    for line in view.lines:
        if line.variant and (gain := view.difference(line, Line(line.row))):
            if cost := _milliseconds(view, line, "seconds_per_image"):
                points[line.row].append((line, cost, gain))
            else:
                untimed.append(line.variant)
    if not points:
        return
    rows = list(points)[:MAX_PANELS]
    figure, every_axes = panels(len(rows))
    handles, guides = {}, {}
    for axes, row in zip(every_axes, rows, strict=True):
        axes.axhline(0, color="grey", linewidth=0.8)
        for line, cost, gain in points[row]:
            number = variants.index(str(line.variant))
            style = {"color": colour(number), "marker": _MARKERS[number % len(_MARKERS)], "linestyle": "none"}
            name = str(line.variant) + captions.UNLABELLED * captions.streams(sheet, line.variant)
            handles[name] = axes.errorbar(cost, metric.sign * gain.mean, gain.half_width, capsize=2, **style)
        if alone := [own for line, *_ in points[row] if (own := _milliseconds(view, line, "base_seconds_per_image"))]:
            guides["model alone"] = axes.axvline(fmean(alone), color="grey", linestyle=":")
        axes.set(title=row, xscale="log", xlabel="ms per image (log)")
        axes.set_ylabel(f"{'gain' if metric.sign > 0 else 'decrease'} in {'test ' * sheet.has_targets}{view.metric}")
        plain_log_ticks(axes.xaxis)
    legend(figure, handles | guides)
    shown = [point for row in rows for point in points[row]]
    devices = {own.applied.timed_on for line, *_ in shown for own in view.outcomes(line) if own.applied}
    named = sorted("one CPU core" if device == "cpu" else device for device in devices if device)
    sentences = [
        f"An analysis that reads test {metric.description}." * sheet.has_targets,
        f"Each method's paired gain over the picked model alone, in {captions.describe_metric(view.metric)} on"
        f" {captions.scored_images(sheet)}, averaged over the table's columns. Higher is better.",
        *captions.describe_intervals(gain for *_, gain in shown),
        f"Times are on {' or '.join(named)}{', so they are not all comparable' * (len(named) > 1)}." * bool(named),
        f"Selected by {captions.describe_rule(sheet, view.rule)}.",
        f"{captions.UNLABELLED} saw unlabelled test images." * any(captions.UNLABELLED in name for name in handles),
        "Runs are missing; see the table." * any(gain.incomplete for *_, gain in shown),
        f"No cost was recorded for {', '.join(dict.fromkeys(untimed))}." * bool(untimed),
        the_first(len(rows), len(points), "rows").strip(),
    ]
    yield Plot(f"{title(view)}: gain against cost", " ".join(filter(None, sentences)), figure)


def _milliseconds(view: View, line: Line, field: str) -> float | None:
    seconds = [getattr(outcome.tried.test, field) for outcome in view.outcomes(line) if outcome.tried]
    return None if not seconds or None in seconds else 1000 * fmean(seconds)
