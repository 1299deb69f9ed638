"""The files of one exported model."""

from pathlib import Path

import torch

from oodbench.compute.tensor_files import save_tensors
from oodbench.core import layout
from oodbench.core.files import whole, write_json, write_text
from oodbench.exporting.card import model_card
from oodbench.exporting.graph import write_onnx
from oodbench.posthoc.deploying import network_for
from oodbench.results.choosing import Choice
from oodbench.results.launches import recalling_plugins
from oodbench.training.combined import Network
from oodbench.training.models import Classifier


def export(choice: Choice, folder: Path) -> None:
    """The folder appears whole or not at all."""
    with recalling_plugins(choice.root):
        pick = layout.checkpoint(choice.pick.run.folder, choice.pick.checkpoint.step)
        network = _standalone(network_for(choice) if choice.applied else Network([Classifier(pick)]))
    blueprint = network.blueprint
    weights = network.members[0].state_dict() if len(network.members) == 1 else network.members.state_dict()
    with whole(folder) as scratch:
        scratch.mkdir()
        difference = write_onnx(network, blueprint.channels, blueprint.image_size, scratch / "model.onnx")
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}
        save_tensors(scratch / "model.safetensors", copies)
        write_json(scratch / "classes.json", list(blueprint.classes))
        write_text(scratch / "README.md", model_card(choice, blueprint, difference))


def _standalone(network: Network) -> Network:
    """In fp32 on the CPU, with LoRA merged and frozen backbones included."""
    for model in network.models:
        model.standalone()
    return Network(network.models, network.views, network.combine)
