"""The sentences that describe each class to a text tower, and the classifier that they give."""

import re
from collections.abc import Sequence
from pathlib import Path

from oodbench.core.errors import UserError, unknown
from oodbench.core.hashing import digest
from oodbench.hparams import Hparams
from oodbench.networks.notes import noted
from oodbench.networks.weights import initial_weights

_SEPARATOR = "|"
_NOT_WORDS = re.compile(r"(n|class)?[\W\d_]*", re.IGNORECASE)
"""Numbers, and WordNet ids such as n01440764."""


def prompts_by_class(hparams: Hparams, classes: Sequence[str]) -> list[list[str]]:
    templates = _parts(hparams["prompts"])
    if not templates or not all("{}" in template for template in templates):
        raise UserError(f'each of the prompts needs {{}} for the class, as in "a photo of a {{}}.{_SEPARATOR}a {{}}"')
    stated = _stated_names(hparams["class_names"], classes)
    for name in classes:
        if name not in stated and _NOT_WORDS.fullmatch(name) and not name.isalpha():
            raise UserError(
                f"a zero-shot head needs words, but a class is called {name!r}; give the hyperparameter "
                f'class_names, as in "{name}=goldfish{_SEPARATOR}..."'
            )
    names = [stated.get(name, name.replace("_", " ")) for name in classes]
    folded = [name.casefold() for name in names]
    if len(set(folded)) < len(names):
        twin = max(folded, key=folded.count)
        raise UserError(f"a zero-shot head cannot tell apart two classes called {twin!r}; rename one in class_names")
    return [[template.replace("{}", name) for template in templates] for name in names]


def zero_shot_weights(hparams: Hparams, classes: Sequence[str], cache_dir: Path | None) -> list[list]:
    """The weight and the bias that turn an image's unit vector into logits."""
    backbone, prompts = hparams["backbone"], prompts_by_class(hparams, classes)

    def encode() -> list[list]:
        from oodbench.networks.clip import text_classifier

        return [tensor.tolist() for tensor in text_classifier(backbone, prompts)]

    return noted(cache_dir, digest("text", initial_weights(backbone, True, cache_dir), prompts), encode)


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(_SEPARATOR) if part.strip()]


def _stated_names(table: str, classes: Sequence[str]) -> dict[str, str]:
    names = {}
    for entry in _parts(table):
        name, _, words = map(str.strip, entry.partition("="))
        if not words:
            raise UserError(f'each entry of class_names should read "class=words", unlike {entry!r}')
        if name not in classes:
            raise unknown("class in class_names", name, classes)
        names[name] = words
    return names
