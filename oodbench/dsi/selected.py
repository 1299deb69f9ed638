"""Loading the classifier and denoisers behind one cell of a finished sweep."""

from functools import partial
from pathlib import Path
from typing import Any

from oodbench.compute.hardware import Hardware
from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.diffusion.loading import load_denoisers
from oodbench.diffusion.precision import denoiser_hardware
from oodbench.diffusion.sampling import Translator
from oodbench.dsi.alignment import Head, head_path
from oodbench.dsi.gate import load_calibration
from oodbench.dsi.options import Options
from oodbench.results.choosing import Choice
from oodbench.results.launches import recalling_plugins
from oodbench.training.models import Classifier


def load_translators(
    options: Options, root: Path, hardware: Hardware, image_size: int, trial_seed: int
) -> dict[str, Translator]:
    variant = options.variant
    denoisers = load_denoisers(variant.denoiser, options.model_folders(root), hardware, image_size)
    return {
        name: Translator(denoisers[name], variant.sampler, trial_seed, variant.transfer_batch_size)
        for name in options.names
    }


def load_selected(choice: Choice) -> dict[str, Any]:
    """The arguments of `DSI`."""
    root, group, pick, applied, tried, _ = choice
    with recalling_plugins(root):
        classifier = Classifier(layout.checkpoint(pick.run.folder, pick.checkpoint.step))
    blueprint = classifier.blueprint
    if blueprint.channels != 3:
        raise UserError(f"this model takes {blueprint.channels} channels, and pictures have 3")
    arguments = {"classifier": classifier, "classes": blueprint.classes, "image_size": blueprint.image_size}
    arguments["bit_depth"] = pick.run.protocol.bit_depth
    if applied is None or tried is None:
        return arguments | {"threshold": 0.0}
    if applied.method != "dsi":
        raise UserError(f"that variant is {applied.method}, not DSI")
    options = Options.of_job(applied.folder)
    variant, folder = options.variant, root / applied.entry.get("logits", "")
    hardware = denoiser_hardware(variant.denoiser, group.protocol.precision)
    arguments["translators"] = load_translators(options, root, hardware, blueprint.image_size, group.place.trial_seed)
    if tried.setting.get("gate") == "reconstruction":
        arguments["calibration"] = load_calibration(folder)
    if variant.align:
        arguments["aligned"] = {
            (name, time): partial(Head.load(head_path(folder, source, time)).logits, classifier)
            for source, name in enumerate(options.names)
            for time in variant.transfer_times(options.names)
        }
    return arguments | tried.setting
