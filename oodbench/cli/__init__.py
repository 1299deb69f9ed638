"""What the commands share: parsing, logging and exit codes."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from oodbench.compute.interruption import Interrupted
from oodbench.core.errors import UserError, unknown
from oodbench.core.memory import spare_lasting_objects
from oodbench.core.progress import set_up_output


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, with the nearest valid flag."""

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        arguments, extras = self.parse_known_intermixed_args(argv)
        if extras:
            flags = self._option_string_actions
            error = unknown("flag", extras[0], flags)
            raise error.hinted("--set KEY=VALUE sets any key of a sweep file.") if "--set" in flags else error
        return arguments


def domain(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("should be a JSON object such as '{\"lr\": 0.001}'")
    return value


def run(main: Callable[[], int]) -> NoReturn:
    set_up_output()
    spare_lasting_objects()
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt, Interrupted:
        print("Stopped. Run the same command again to go on.", file=sys.stderr)
        sys.exit(130)
