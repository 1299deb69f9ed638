"""Loading the classifier and denoisers behind one cell of a finished sweep."""

from collections.abc import Iterable
from pathlib import Path

from oodbench.compute.hardware import choose_hardware
from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.files import read_json
from oodbench.core.plugins import load_plugins
from oodbench.diffusion.loading import load_denoisers
from oodbench.diffusion.sampling import Translator
from oodbench.dsi.spec import DSISpec
from oodbench.results.choosing import Choice
from oodbench.results.last_launch import recalling_plugins
from oodbench.training.models import Classifier


def load_selected(choice: Choice, plugins: Iterable[str | Path]) -> tuple[Classifier, dict[str, Translator]]:
    root, group, pick, variant, _ = choice
    load_plugins(plugins)
    with recalling_plugins(root):
        classifier = Classifier(layout.checkpoint(pick.run.folder, pick.record["step"]))
    if classifier.blueprint.channels != 3:
        raise UserError(f"this model takes {classifier.blueprint.channels} channels, and pictures have 3")
    if variant is None:
        return classifier, {}
    spec = DSISpec(read_json(group.dsi[variant].folder / layout.JOB)["spec"], root)
    denoisers = load_denoisers(spec.variant.denoiser, spec.model_folders(), choose_hardware(group.protocol.precision))
    return classifier, {
        name: Translator(denoiser, spec.variant.sampler, group.slot.trial_seed) for name, denoiser in denoisers.items()
    }
