"""The base of every settings table, and its one-line errors."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from oodbench.core.errors import Unknown, UserError, unknown


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        values = cls._gather(values) if isinstance(values, dict) else values
        fields = cls.model_fields
        for key in values if isinstance(values, Mapping) else ():
            if key not in fields:
                raise ValueError(unknown("key", key, fields))
        return values

    @classmethod
    def _gather(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A table whose keys are not all fields moves the others into one here."""
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise _as_user_error(error, where) from None


def _as_user_error(error: ValidationError, where: str) -> UserError:
    """An unknown key stays an `Unknown`, so that a caller can say where it belongs."""
    raised = error.errors()[0].get("ctx", {}).get("error")
    cause = raised.args[0] if isinstance(raised, ValueError) and raised.args else None
    problem = cause if isinstance(cause, Unknown) else UserError()
    problem.args = (_first_problem(error, where),)
    return problem


def _first_problem(error: ValidationError, where: str) -> str:
    problem = error.errors()[0]
    # Union members add their type names to the location; only keys mean something to the user.
    keys = [
        key for key in problem["loc"] if isinstance(key, str) and key not in ("int", "str", "stages") and "[" not in key
    ]
    location = ".".join(filter(None, [where, *keys]))
    context = problem.get("ctx", {})
    if problem["type"] == "value_error":
        message = str(context["error"])
    elif problem["type"] == "literal_error":
        message = str(unknown("value", problem["input"], context["expected"].split("'")[1::2]))
    elif problem["type"] == "union_tag_invalid":
        message = str(unknown("kind", context["tag"], context["expected_tags"].split("'")[1::2]))
    elif problem["type"] in ("missing", "union_tag_not_found"):
        message = f"{context.get('discriminator', 'this key')} is required"
    else:
        message = f"{problem['msg'].replace('Input should', 'should')}, not {problem['input']!r}"
    return f"{location}: {message}" if location else message
