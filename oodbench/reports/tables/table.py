"""A table, ready to be written in any format."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

Mark = Literal["", "↑", "⇑"]
"""A post-hoc method improves on the model alone; and does so with intervals that do not overlap."""


class Entry(NamedTuple):
    text: str
    mark: Mark = ""
    bold: bool = False

    def __str__(self) -> str:
        return f"{self.text} {self.mark}".rstrip()


@dataclass
class Table:
    title: str
    caption: str
    header: list[str]
    rows: list[list[Entry]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    label_columns: int = 1
    bold_caption: str = ""
    """What bold means, for the formats that have it."""

    @property
    def full_caption(self) -> str:
        return f"{self.caption} {self.bold_caption}".rstrip()

    def add(self, *cells: str | Entry) -> None:
        self.rows.append([Entry(cell) if isinstance(cell, str) else cell for cell in cells])

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame([list(map(str, row)) for row in self.rows], columns=self.header)
