"""The DSI paper's figures."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from safetensors.numpy import load_file

from oodbench.reports.cells import Column, Outcome
from oodbench.reports.figures.plots import MAX_PANELS, Plot, colour, legend, panels, the_first
from oodbench.reports.sheets import Sheet
from oodbench.reports.tables.captions import describe_rule

_AXES = {
    "start_times": "start time",
    "threshold": "threshold k",
    "members": "ensemble",
    "confidence": "confidence score",
    "gate": "gate",
}
_MAX_CLASS_LABELS = 20


def dsi_plots(sheet: Sheet, rule: str, root: Path, pictures: bool) -> Iterator[Plot]:
    for variant in filter(sheet.is_dsi, sheet.variants(rule)):
        outcomes: dict[Column, list[Outcome]] = {}
        for column in sheet.columns:
            cells = (sheet.cell(rule, row, variant, column) for row in sheet.rows)
            if found := [outcome for cell in cells for outcome in cell.outcomes.values()]:
                outcomes[column] = found
        shown = dict(list(outcomes.items())[:MAX_PANELS])
        for column, found in shown.items() if pictures else ():
            yield from _transfers(sheet, rule, variant, column, found, root)
        if shown:
            curves = (plot for axis in _AXES for plot in _sensitivity(sheet, rule, variant, shown, axis))
            for plot in chain([_ratios(sheet, rule, variant, shown)], curves):
                yield plot._replace(caption=plot.caption + the_first(len(shown), len(outcomes), "columns"))


def _transfers(
    sheet: Sheet, rule: str, variant: str, column: Column, outcomes: list[Outcome], root: Path
) -> Iterator[Plot]:
    """Figures 1, 7 and 8."""
    for outcome in outcomes:
        assert outcome.applied and outcome.tried
        path = root / outcome.applied.entry["samples"]
        samples = load_file(path) if path.exists() else {}
        made = [name.removesuffix("/") for name in samples if name.endswith("/")]
        if not made:
            continue
        chosen = outcome.tried.setting["start_times"]
        time = max([text for text in made if float(text) in chosen] or made, key=float)
        rows = {"training": samples["training"], "test": samples[f"{time}/"]}
        rows |= {
            f"to {name.partition('/')[2]}": images
            for name, images in sorted(samples.items())
            if name.startswith(f"{time}/") and name != f"{time}/"
        }
        figure = Figure(figsize=(10.5, len(rows) + 0.1))
        width = max(map(len, rows.values()))
        for axes, (name, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
            axes.imshow(_strip(images, width), interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_ylabel(name, rotation=0, ha="right", va="center")
        caption = (
            f"Training images; the first test images that were transferred at start time {time}; and below each, its"
            " transfers."
        )
        yield Plot(f"{sheet.title}: {variant} transfers of {sheet.label(column)}", caption, figure)
        return


def _strip(images: np.ndarray, width: int) -> np.ndarray:
    count, channels, side, _ = images.shape
    tiles = np.full((width, side, side + max(1, side // 24), 3), 255, np.uint8)
    tiles[:count, :, :side] = 0
    tiles[:count, :, :side, : 3 if channels == 1 else channels] = images.transpose(0, 2, 3, 1)
    return np.hstack(list(tiles))


def _ratios(sheet: Sheet, rule: str, variant: str, outcomes: dict[Column, list[Outcome]]) -> Plot:
    """Figure 4."""
    figure, every_axes = panels(len(outcomes))
    handles = {}
    for axes, (column, found) in zip(every_axes, outcomes.items(), strict=True):
        classes = found[0].group.posthoc[variant][0].record["classes"]
        for number, ratio in enumerate(("preservation", "correction")):
            by_class = zip(*(getattr(outcome.tried.test, ratio) for outcome in found if outcome.tried), strict=True)
            means = [
                100 * fmean(known) if (known := [v for v in values if v is not None]) else np.nan for values in by_class
            ]
            handles[ratio] = axes.bar(np.arange(len(classes)) + 0.4 * number - 0.2, means, 0.4, color=colour(number))
        if len(classes) <= _MAX_CLASS_LABELS:
            axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right")
        axes.set(title=sheet.label(column), ylim=(0, 100), ylabel="right with DSI, %")
    legend(figure, handles)
    caption = (
        "An analysis that reads test accuracy. Per class, the share of the base method's right predictions that DSI"
        " preserves, and of its wrong ones that DSI corrects."
        f" Mean over algorithms and trials, selected by {describe_rule(sheet, rule)}."
    )
    return Plot(f"{sheet.title}: what {variant} preserves and corrects", caption, figure)


def _with_one_gate_key(setting: dict[str, Any]) -> dict[str, Any]:
    """A setting has no key for the paper's gate, and two for the other."""
    gate = f"reconstruction {setting['gate_quantile']:g}" if setting.get("gate") == "reconstruction" else "confidence"
    return setting | {"gate": gate, "gate_quantile": None}


def _sensitivity(
    sheet: Sheet, rule: str, variant: str, outcomes: dict[Column, list[Outcome]], axis: str
) -> Iterator[Plot]:
    """Figures 5 and 6: one setting varies, and the others stay as the rule chose them."""
    curves: dict[Column, dict[str, dict[Any, list[float]]]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(list))
    )
    for column, found in outcomes.items():
        for outcome in found:
            assert outcome.applied and outcome.tried
            chosen = _with_one_gate_key(outcome.tried.setting)
            for result in outcome.applied.tried:
                setting = _with_one_gate_key(result.setting)
                if setting | {axis: chosen[axis]} == chosen:
                    value = setting[axis]
                    label = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
                    curves[column][outcome.group.label][label].append(100 * result.test.accuracy)
    if all(len(points) < 2 for by_algorithm in curves.values() for points in by_algorithm.values()):
        return
    figure, every_axes = panels(len(curves))
    handles = {}
    for axes, (column, by_algorithm) in zip(every_axes, curves.items(), strict=True):
        for row, points in by_algorithm.items():
            shade, means = colour(sheet.rows.index(row)), [fmean(values) for values in points.values()]
            labels = list(points)
            if axis in ("members", "confidence", "gate"):
                (handles[row],) = axes.plot(means, labels, "o", color=shade)
                axes.set(xlabel="test accuracy, %", ylabel=_AXES[axis])
                axes.margins(y=0.15)
            else:
                # Schedules of several start times have no place on a number line.
                places: Any = labels if any("," in label for label in labels) else [float(label) for label in labels]
                (handles[row],) = axes.plot(places, means, "o-", color=shade, markersize=3)
                axes.set(xlabel=_AXES[axis], ylabel="test accuracy, %")
        axes.set_title(sheet.label(column))
    legend(figure, handles)
    caption = (
        f"An analysis that reads test accuracy, as a mean over trials. The other settings are those that the {rule}"
        " rule chose."
    )
    yield Plot(f"{sheet.title}: {variant} accuracy by {_AXES[axis]}", caption, figure)
