"""Distribution Shift Inversion (Yu et al., CVPR 2023)."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oodbench.dsi.wrapper import DSI

__all__ = ["DSI"]


def __getattr__(name: str) -> Any:
    """Planning imports this package's settings, and must not wait for torch."""
    if name != "DSI":
        raise AttributeError(name)
    from oodbench.dsi.wrapper import DSI

    return DSI
