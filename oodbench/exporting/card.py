"""The model card: how to call an exported model, how it was made, and what is known of it."""

from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

import oodbench
from oodbench.networks import pretraining
from oodbench.reports.formats.escaping import markdown
from oodbench.results.choosing import Choice
from oodbench.results.rules import RULES
from oodbench.training.models import Blueprint

_TEMPLATES = Environment(
    loader=PackageLoader("oodbench.exporting"),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
    finalize=lambda value: markdown(str(value)),
)


def model_card(choice: Choice, blueprint: Blueprint, onnx_difference: float) -> str:
    group, run, checkpoint = choice.group, choice.pick.run, choice.pick.checkpoint
    protocol, slot = run.protocol, run.slot
    roles: list[tuple[int, Literal["in", "out"], str]] = [
        *((env, "out", "training, held-out images") for env in slot.train_envs),
        *((env, "out", "validation") for env in protocol.validating_envs),
        *((env, "in", "test") for env in slot.test_envs),
    ]
    targets = slot.test_envs or [None]
    return _TEMPLATES.get_template("card.md.j2").render(
        version=oodbench.__version__,
        label=group.label,
        run=run,
        step=checkpoint.step,
        blueprint=blueprint,
        pretraining=pretraining(run.hparams["backbone"], run.hparams["pretrained"]),
        rule=RULES[group.checkpoint_rule(choice.rule)].description.replace("{metric}", group.rule_settings.metric),
        accuracies=[
            (protocol.domains[env], role, f"{100 * checkpoint.accuracy(env, part):.1f}")
            for env, part, role in roles
            if f"env{env}_{part}_acc" in checkpoint.values
        ],
        applied=choice.applied,
        tried=choice.tried,
        scored_on="the held-out training images" if group.target is None else protocol.domains[group.target],
        cautions=[
            *protocol.differences,
            *(own.text for own in protocol.cautions if any(own.concerns(slot.train_envs, env) for env in targets)),
        ],
        onnx_difference=f"{onnx_difference:.1e}",
    )
