"""Flags for the keys of a sweep file, derived from its model. Each overrides the file's key of the same name."""

import argparse
import tomllib
import types
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from oodbench import cli
from oodbench.jobs.resources import SlurmSettings
from oodbench.jobs.sweep_file import Sweep, merged

_SINGULARS = {"datasets": "--dataset", "algorithms": "--algorithm", "plugins": "--plugin"}
_SLURM = "slurm_"


def add_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    for name, field in _flagged_fields():
        if name not in without and name.partition("_")[0] not in without:
            spellings = [f"--{name}", *([_SINGULARS[name]] if name in _SINGULARS else [])]
            # Plug-ins add up; any other flag that is given twice has its last value.
            repeating: dict[str, Any] = {"action": "extend"} if name == "plugins" else {}
            parser.add_argument(*spellings, **_parsing(field) | repeating)
    add = parser.add_argument
    add("--skip_model_save", dest="keep_checkpoints", action="store_const", const="none", help="keep no checkpoint")
    add("--save_model_every_checkpoint", dest="keep_checkpoints", action="store_const", const="all", help="keep all")
    add("--set", action="append", type=_assignment, default=[], metavar="KEY=VALUE", help="any key of a sweep file")


def overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {key: value for key, value in vars(arguments).items() if key in Sweep.model_fields and value is not None}
    for assignment in [*arguments.set, {"slurm": slurm_overrides(arguments)}]:
        values = merged(values, assignment)
    return values


def slurm_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {key: value for key, value in vars(arguments).items() if value is not None}
    return {key.removeprefix(_SLURM): value for key, value in given.items() if key.startswith(_SLURM)}


def _flagged_fields() -> Iterator[tuple[str, FieldInfo]]:
    for prefix, model in (("", Sweep), (_SLURM, SlurmSettings)):
        yield from ((prefix + name, field) for name, field in model.model_fields.items() if field.description)


def _parsing(field: FieldInfo) -> dict[str, Any]:
    """Argparse only converts the text. The model checks the value, as it does a file's."""
    kind, help_text = _without_none(field.annotation), str(field.description).replace("%", "%%")
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction, "help": help_text}
    if isinstance(field.default, int | float | str):
        help_text += f" (default: {field.default})"
    if get_origin(kind) is list:
        item = cli.domain if get_args(kind) == (int | str,) else str
        return {"nargs": "+", "type": item, "metavar": "NAME", "help": help_text}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(get_args(kind)), "help": help_text}
    convert = cli.json_object if get_origin(kind) is dict else kind
    return {"type": convert, "metavar": {int: "N", float: "X", str: "TEXT"}.get(kind, "JSON"), "help": help_text}


def _without_none(kind: Any) -> Any:
    while get_origin(kind) in (Union, types.UnionType, Annotated):
        kind = get_args(kind)[0]
    return kind


def _assignment(text: str) -> dict[str, Any]:
    """`slurm.train.time=600` as nested tables. A value that is not TOML is text."""
    path, equals, written = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} should look like KEY=VALUE")
    try:
        value = tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        value = written
    for key in reversed(path.strip().split(".")):
        value = {key: value}
    return value
