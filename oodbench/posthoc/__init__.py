"""What can be done to trained models, one method per file. Importing this package registers them, without torch."""

from oodbench.core.registry import import_all
from oodbench.core.settings import Settings
from oodbench.posthoc.base import METHODS, Method
from oodbench.posthoc.images import Images, Source, View

__all__ = ["METHODS", "Images", "Method", "Settings", "Source", "View"]

import_all(__name__, __path__)
