"""A chart as inline SVG, in few bytes: whole pixels, relative moves, and styles left to the page's style sheet."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup, escape
from matplotlib.ticker import MaxNLocator

from oodbench.reports.figures.charts import Chart, Pen, Series, shortened

WIDTH, HEIGHT = 250, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 232, 26, 132
_LABEL_CHARACTERS = 38
_TICK_CHARACTERS = 34
_MAX_NAMES = 8
_LOCATOR = MaxNLocator(4, steps=[1, 2, 2.5, 5, 10])


class Axis(NamedTuple):
    low: float
    high: float
    """Both as powers of ten, if it is logarithmic."""
    is_log: bool
    ticks: dict[float, str]

    @classmethod
    def around(cls, values: Sequence[float], is_log: bool, names: Sequence[str] = ()) -> Axis:
        if names:
            every = math.ceil(len(names) / _MAX_NAMES)
            length = max(3, _TICK_CHARACTERS * every // len(names))
            labels = {float(n): shortened(name, length) for n, name in enumerate(names) if n % every == 0}
            return cls(-0.5, len(names) - 0.5, False, labels)
        finite = [value for value in values if math.isfinite(value)] or [0]
        low, high = min(finite), max(finite)
        if is_log:
            low, high = round(math.log10(low), 9), round(math.log10(high), 9)
            if math.floor(high) - math.ceil(low) < 1:
                low, high = math.floor(low), math.ceil(high)
            powers = range(math.ceil(low), math.floor(high) + 1, math.ceil((high - low) / 4))
            return cls(low, high, True, {10.0**power: _written(10.0**power) for power in powers})
        if high - low <= 1e-4 * abs(high):  # Ticks that close would all read the same.
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        ticks, slack = list(map(float, _LOCATOR.tick_values(low, high))), (high - low) / 1e6
        return cls(low, high, False, {t: _written(t) for t in ticks if low - slack <= t <= high + slack})

    def pixels(self, values: Sequence[float], start: int, end: int) -> list[int | None]:
        scale = (end - start) / (self.high - self.low)
        places = map(math.log10, values) if self.is_log else values
        return [round(start + scale * (place - self.low)) if math.isfinite(place) else None for place in places]


def _written(number: float) -> str:
    if number and not 1e-3 <= abs(number) < 1e5:
        mantissa, power = f"{number:.3e}".split("e")
        return f"{float(mantissa):g}e{int(power)}"
    return f"{number + 0:g}"


def pen_class(pen: Pen) -> str:
    return f"c{pen.colour}" + f" {pen.style}" * (pen.style != "solid")


def as_svg(chart: Chart) -> Markup:
    across = Axis.around([x for series in chart.series for x in series.x], chart.log_x, chart.x_names)
    up = Axis.around([y for series in chart.series for y in series.y], chart.log_y)
    if chart.x_zero:
        across.ticks[chart.x_zero] = "0"
    columns = list(zip(across.pixels(list(across.ticks), _LEFT, _RIGHT), across.ticks.values(), strict=True))
    rows = list(zip(up.pixels(list(up.ticks), _BOTTOM, _TOP), up.ticks.values(), strict=True))
    grid = [f"M{x} {_TOP}V{_BOTTOM + 4}" for x, _ in columns] + [f"M{_LEFT - 4} {y}H{_RIGHT}" for y, _ in rows]
    paths: dict[Pen, str] = defaultdict(str)
    for series in chart.series:
        paths[series.pen] += _path(series, across, up)
    title = shortened(chart.y_label, _LABEL_CHARACTERS - 6 * chart.log_y) + " (log)" * chart.log_y
    x_label = shortened(chart.x_label, _LABEL_CHARACTERS - 6 * chart.log_x) + " (log)" * chart.log_x
    parts = [
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}"><text x="2" y="13">{escape(title)}</text><path d="{"".join(grid)}"/>',
        *(f'<text x="{x}" y="{_BOTTOM + 16}">{escape(text)}</text>' for x, text in columns),
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{HEIGHT - 6}">{escape(x_label)}</text><g>',
        *(f'<text y="{y}">{text}</text>' for y, text in rows),
        "</g>",
        *(f'<path class="{pen_class(pen)}" d="{path}"/>' for pen, path in paths.items()),
        "</svg>",
    ]
    return Markup("".join(parts))


def _path(series: Series, across: Axis, up: Axis) -> str:
    """A point is a line of no length, which round caps make a dot."""
    pixels = list(zip(across.pixels(series.x, _LEFT, _RIGHT), up.pixels(series.y, _BOTTOM, _TOP), strict=True))
    is_line = series.pen.style not in ("points", "halos")
    if not is_line:
        pixels = sorted({(x, y) for x, y in pixels if x is not None and y is not None})
    steps, last = [], None
    for x, y in pixels:
        if x is None or y is None:
            last = None
            continue
        if last is None:
            steps.append(f"M{x} {y}l0 0" if is_line else f"M{x} {y}z")
        elif (x, y) != last:
            steps.append(f" {x - last[0]} {y - last[1]}" if is_line else f"m{x - last[0]} {y - last[1]}z")
        last = x, y
    return "".join(steps).replace(" -", "-")
