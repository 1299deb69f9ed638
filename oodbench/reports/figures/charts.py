"""Small charts as plain data. A report has thousands, so the page draws them as SVG; files come from matplotlib."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Style = Literal["solid", "dashed", "dotted", "points", "halos"]
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#7b4fb5", "#8c6d31", "#6b7078")
"""Okabe and Ito's colours, which colour-blind readers can tell apart, then two more and grey."""
GREY = len(PALETTE) - 1
_LOG_RATIO = 15


class Pen(NamedTuple):
    colour: int
    """A position in the palette."""
    style: Style = "solid"


class Series(NamedTuple):
    pen: Pen
    x: Sequence[float]
    y: Sequence[float]
    """NaN leaves a gap."""


class Chart(NamedTuple):
    y_label: str
    x_label: str
    series: list[Series]
    log_x: bool = False
    log_y: bool = False
    x_names: Sequence[str] = ()
    """If there are any, x is a position among them."""
    x_zero: float | None = None
    """The power of ten that stands for 0 on a logarithmic x axis, below all other values."""


class Panels(NamedTuple):
    charts: list[Chart]
    legend: dict[str, Pen]
    notes: Sequence[str] = ()


def spans_decades(values: Sequence[float]) -> bool:
    """Whether they read better on a logarithmic axis."""
    return bool(values) and 0 < _LOG_RATIO * min(values) < max(values)


def shortened(name: str, length: int) -> str:
    """Long names often differ only at one end, so the middle goes."""
    return name if len(name) <= length else f"{name[: length // 2]}…{name[len(name) - (length - 1) // 2 :]}"
