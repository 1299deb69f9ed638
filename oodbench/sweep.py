"""Launch a sweep, see its status, cancel it, or delete its unfinished jobs."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from oodbench import cli
from oodbench.cli import flags
from oodbench.core.errors import UserError, unknown
from oodbench.core.wording import counted
from oodbench.jobs import Sweep, inspection, launch, read_sweep
from oodbench.jobs.planning.estimates import dry_run

COMMANDS = ("launch", "status", "cancel", "delete_incomplete")
_SLURM_FLAGS = {"partition": str, "account": str, "gpus": int, "cpus": int, "memory": str, "time": int, "pack": int}


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="python -m oodbench.sweep", description=__doc__)
    add = parser.add_argument
    add("command", metavar="|".join(COMMANDS))
    add("file", nargs="?", help="a TOML sweep file, or a bundled sweep such as demo")
    add("--output_dir", help="default: results/<sweep name>")
    add("--datasets", "--dataset", nargs="+", help="registered names, domain/class/image folders or CSV files")
    add("--algorithms", "--algorithm", nargs="+", help="append +SWAD for weight averaging")
    add("--n_hparams", type=int, help="hyperparameter draws (default: 20); draw 0 is the defaults")
    add("--n_hparams_from", type=int)
    add("--n_trials", type=int, help="default: 3")
    add("--seed", type=int, help="if not 0, changes every run's seed")
    add("--selection", nargs="+", metavar="RULE", help="validation (default), variation, leave_one_out, oracle")
    add("--single_test_envs", action="store_true", help="drop the leave_one_out rule and its runs")
    flags.add_run_flags(parser)
    add("--command_launcher", help="local (default), multi_gpu, slurm or dummy")
    add("--workers", type=int, help="jobs at once on this machine")
    add("--jobs_per_gpu", type=int)
    for name, kind in _SLURM_FLAGS.items():
        add(f"--slurm_{name}", type=kind, metavar=name.upper())
    add("--dry_run", action="store_true", help="print the jobs by stage and their disk use; needs no data")
    add("--skip_confirmation", action="store_true", help="delete without asking")
    return parser


def _refuse_swallowed_file(arguments: argparse.Namespace) -> None:
    """A flag that takes several values also takes a sweep file that follows it."""
    values = (str(value) for values in vars(arguments).values() if isinstance(values, list) for value in values)
    if file := next((value for value in values if value.endswith(".toml")), None):
        raise UserError(f"{file} was read as a flag's value; put it right after {arguments.command}")


def _sweep(arguments: argparse.Namespace) -> Sweep:
    slurm = {name: value for name in _SLURM_FLAGS if (value := getattr(arguments, f"slurm_{name}")) is not None}
    arguments.set.append({"slurm": slurm})
    sweep = read_sweep(arguments.file, **flags.overrides(arguments))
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
        if arguments.skip_confirmation or not sys.stdin.isatty():
            return True
        return (
            input(f"Delete {counted(count, 'unfinished job')} and any saved progress? [y/N] ").lower().startswith("y")
        )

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
