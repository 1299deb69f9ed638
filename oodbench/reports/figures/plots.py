"""What the figure modules share."""

import io
import math
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from PIL import Image

from oodbench.reports.figures.charts import shortened

STYLE: Any = {
    # Users' names are not TeX.
    "text.parse_math": False,
    "font.size": 9,
    "axes.formatter.limits": (-3, 5),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
MAX_PANELS = 24
NAME_LENGTH = 30
_MAX_COLUMNS = 4
_PALETTE_SIZE = 64
_LEGEND_ROWS_PER_INCH = 4.5


class Plot(NamedTuple):
    title: str
    caption: str
    figure: Figure

    def rendered(self, file_format: str, dpi: int = 130) -> bytes:
        data = io.BytesIO()
        with matplotlib.rc_context(STYLE):
            self.figure.savefig(data, format=file_format, dpi=dpi, bbox_inches="tight")
        return data.getvalue()

    def compact_png(self) -> bytes:
        """For the page. With a palette a plot takes a fraction of the bytes; pictures and colour scales keep theirs."""
        if any(axes.images or axes.get_label() == "<colorbar>" for axes in self.figure.axes):
            return self.rendered("png")
        dpi = 130 if len(self.figure.axes) <= _MAX_COLUMNS else 90
        picture = Image.open(io.BytesIO(self.rendered("png", dpi))).convert("RGB")
        picture.quantize(_PALETTE_SIZE, Image.Quantize.FASTOCTREE).save(data := io.BytesIO(), "PNG")
        return data.getvalue()


def panels(count: int) -> tuple[Figure, list[Any]]:
    columns = min(count, _MAX_COLUMNS)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(4, 3.1 * columns), 2.8 * rows + 0.3))
    return figure, [figure.add_subplot(rows, columns, position + 1) for position in range(count)]


def colour(number: int) -> Any:
    """Ten strong colours, then their pale twins."""
    return matplotlib.colormaps["tab20"]((2 * number + number // 10) % 20)


def legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Beside the panels. The figure widens to make room for it."""
    names, (width, height) = [shortened(name, NAME_LENGTH) for name in handles], figure.get_size_inches()
    columns = math.ceil(len(names) / int(_LEGEND_ROWS_PER_INCH * height))
    figure.set_figwidth(width + columns * (0.6 + 0.07 * max(map(len, names))))
    figure.legend(handles.values(), names, loc="outside right center", ncols=columns, frameon=False)


def plain_log_ticks(axis: Any, zero: float | None = None) -> None:
    """Matplotlib writes its own in TeX, which `STYLE` turns off."""
    low, high = axis.get_view_interval()
    first, last = math.ceil(math.log10(low)), math.floor(math.log10(high))
    if last <= first:
        first, last = first - 1, last + 1
    first = round(math.log10(zero)) if zero else first
    powers = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / 4))]
    axis.set_ticks(powers, ["0" if power == zero else f"{power:g}" for power in powers])
    axis.set_minor_formatter(NullFormatter())


def the_first(shown: int, total: int, things: str) -> str:
    """The end of the caption of a figure that has no room for all."""
    return f" It has the first {shown} of {total} {things}." * (shown < total)
