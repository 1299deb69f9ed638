"""Loading the classifier and denoisers behind one cell of a finished sweep."""

from oodbench.compute.hardware import choose_hardware
from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.diffusion.loading import load_denoisers
from oodbench.diffusion.sampling import Translator
from oodbench.dsi.options import Options
from oodbench.results.choosing import Choice
from oodbench.results.launches import recalling_plugins
from oodbench.training.models import Classifier


def load_selected(choice: Choice) -> tuple[Classifier, dict[str, Translator]]:
    root, group, pick, applied, _ = choice
    with recalling_plugins(root):
        classifier = Classifier(layout.checkpoint(pick.run.folder, pick.checkpoint.step))
    if classifier.blueprint.channels != 3:
        raise UserError(f"this model takes {classifier.blueprint.channels} channels, and pictures have 3")
    if applied is None:
        return classifier, {}
    if applied.method != "dsi":
        raise UserError(f"that variant is {applied.method}, not DSI")
    options, hardware = Options.of_job(applied.folder), choose_hardware(group.protocol.precision)
    denoisers = load_denoisers(options.variant.denoiser, options.model_folders(root), hardware)
    return classifier, {
        name: Translator(denoiser, options.variant.sampler, group.place.trial_seed)
        for name, denoiser in denoisers.items()
    }
