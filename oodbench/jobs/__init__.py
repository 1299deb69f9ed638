"""From a sweep file to finished jobs. Torch is imported only inside a running job."""

from oodbench.jobs.launching import launch
from oodbench.jobs.sweep_file import Sweep, read_sweep

__all__ = ["Sweep", "launch", "read_sweep"]
