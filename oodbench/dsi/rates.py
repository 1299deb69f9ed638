"""Seconds per image of a classifier's pass and of a denoiser's call, noted where the work is really done.

DSI's cost is put together from them, since the job that scores a setting only reads stored logits.
"""

from pathlib import Path

from oodbench.compute.clock import device_name
from oodbench.core.files import read_json, write_json
from oodbench.results.posthoc import COSTS

PASS, CALL = "pass", "call"
Rates = dict[str, float]


def read_rates(folder: Path) -> dict[str, Rates]:
    """By device."""
    return read_json(folder / COSTS) if (folder / COSTS).exists() else {}


def note_rates(folder: Path, measured: Rates) -> None:
    """The lowest is kept, because a first or a small batch is slower."""
    by_device = read_rates(folder)
    known = by_device.setdefault(device_name(), {})
    known |= {work: min(seconds, known.get(work, seconds)) for work, seconds in measured.items()}
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / COSTS, by_device)
