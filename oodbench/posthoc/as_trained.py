"""The picked model itself. Runs never see corrupted images, so this scores it on them."""

from oodbench.core.settings import Settings
from oodbench.posthoc.base import METHODS
from oodbench.posthoc.images import PLAIN, View
from oodbench.posthoc.views import Viewing


@METHODS.register
class AsTrained(Viewing):
    registry_name = "as_trained"

    def views(self, setting: Settings) -> list[View]:
        return [PLAIN]
