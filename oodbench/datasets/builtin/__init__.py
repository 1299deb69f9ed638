"""The datasets that have a name. A new file here registers itself."""

from oodbench.core.registry import import_all

import_all(__name__, __path__)
