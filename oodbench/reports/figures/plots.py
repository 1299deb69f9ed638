"""What the figure modules share."""

import io
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

STYLE: Any = {
    # Users' names are not TeX.
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
_MAX_COLUMNS = 4


class Plot(NamedTuple):
    title: str
    caption: str
    figure: Figure

    def rendered(self, file_format: str) -> bytes:
        data = io.BytesIO()
        with matplotlib.rc_context(STYLE):
            self.figure.savefig(data, format=file_format, dpi=130, bbox_inches="tight")
        return data.getvalue()


def panels(count: int) -> tuple[Figure, list[Any]]:
    columns = min(count, _MAX_COLUMNS)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(5.5, 3.1 * columns + 1), 2.8 * rows + 0.3))
    return figure, [figure.add_subplot(rows, columns, position + 1) for position in range(count)]


def colour(number: int) -> Any:
    """Ten strong colours, then their pale twins."""
    return matplotlib.colormaps["tab20"]((2 * number + number // 10) % 20)


def legend(figure: Figure, handles: dict[str, Any]) -> None:
    figure.legend(handles.values(), handles.keys(), loc="outside right upper", frameon=False)
