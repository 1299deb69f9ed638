"""Launch a sweep, see its status, cancel it, or delete its unfinished jobs."""

import argparse
import signal
from collections.abc import Sequence
from pathlib import Path

from oodbench import cli
from oodbench.cli import flags
from oodbench.core.errors import UserError, unknown
from oodbench.core.wording import counted
from oodbench.jobs import Sweep, inspection, launch, read_sweep
from oodbench.jobs.estimates import dry_run

COMMANDS = ("launch", "status", "cancel", "delete_incomplete")


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="python -m oodbench.sweep", description=__doc__)
    add = parser.add_argument
    add("command", metavar="|".join(COMMANDS))
    add("file", nargs="?", help="a TOML sweep file, or a bundled sweep such as demo")
    flags.add_flags(parser)
    add("--single_test_envs", action="store_true", help="drop the leave_one_out rule and its runs")
    add("--dry_run", action="store_true", help="print the jobs by stage and their disk use; needs no data")
    add("--skip_confirmation", action="store_true", help="delete without asking")
    return parser


def _refuse_swallowed_file(arguments: argparse.Namespace) -> None:
    """A flag that takes several values also takes a sweep file that follows it."""
    values = (str(value) for values in vars(arguments).values() if isinstance(values, list) for value in values)
    if file := next((value for value in values if value.endswith(".toml")), None):
        raise UserError(f"{file} was read as a flag's value; put it right after {arguments.command}")


def _sweep(arguments: argparse.Namespace) -> Sweep:
    slurm, sweep = flags.slurm_overrides(arguments), read_sweep(arguments.file, **flags.overrides(arguments))
    if slurm and sweep.command_launcher != "slurm":
        raise UserError(f"--slurm_{min(slurm)} needs --command_launcher slurm")
    if (arguments.workers or arguments.jobs_per_gpu) and sweep.command_launcher == "slurm":
        raise UserError("--workers and --jobs_per_gpu are for this machine; on SLURM set slurm.max_running")
    if arguments.single_test_envs and "leave_one_out" in sweep.rules:
        return sweep.model_copy(update={"selection": [rule for rule in sweep.rules if rule != "leave_one_out"] or None})
    return sweep


def _folder(arguments: argparse.Namespace) -> Path:
    if arguments.output_dir or (arguments.file and Path(arguments.file).is_dir()):
        return Path(arguments.output_dir or arguments.file).expanduser().absolute()
    if not arguments.file and not arguments.datasets:
        raise UserError(f"{arguments.command} needs the sweep's file or its --output_dir")
    return _sweep(arguments).folder


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse(argv)
    _refuse_swallowed_file(arguments)

    def confirm(count: int) -> bool:
        if arguments.dry_run:
            print(f"Would delete {counted(count, 'unfinished job')}.")
            return False
        if arguments.skip_confirmation:
            return True
        try:
            answer = input(f"Delete {counted(count, 'unfinished job')} and any saved progress? [y/N] ")
        except EOFError:
            raise UserError("there is no one to confirm that; pass --skip_confirmation") from None
        return answer.strip().lower().startswith("y")

    match arguments.command:
        case "launch" if arguments.dry_run:
            print(dry_run(_sweep(arguments)))
        case "launch":
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            return 0 if launch(_sweep(arguments)) else 1
        case "status":
            print(inspection.status(_folder(arguments)))
        case "cancel" if arguments.dry_run:
            raise UserError("cancel has no dry run; status shows what is running")
        case "cancel":
            print(inspection.cancel(_folder(arguments)))
        case "delete_incomplete":
            print(f"Deleted {counted(inspection.delete_incomplete(_folder(arguments), confirm), 'unfinished job')}.")
        case command:
            raise unknown("command", command, COMMANDS)
    return 0


if __name__ == "__main__":
    cli.run(main)
