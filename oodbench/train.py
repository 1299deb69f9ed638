"""Train one model. Running the command again resumes it."""

import signal
from collections.abc import Sequence

from oodbench import cli
from oodbench.cli import flags
from oodbench.compute import interruption
from oodbench.jobs import read_sweep

_NOT_SHARED = (
    *("datasets", "algorithms", "output_dir", "seed"),  # This command words them its own way.
    *("n_hparams", "n_hparams_from", "n_trials", "repeats", "selection", "baseline", "prune"),
    *("command_launcher", "workers", "jobs_per_gpu", "slurm"),
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(prog="python -m oodbench.train", description=__doc__)
    add = parser.add_argument
    add("--dataset", dest="datasets", nargs=1, required=True, help="a name, a domain/class/image folder or a CSV file")
    add("--algorithm", dest="algorithms", nargs=1, help="default: ERM")
    add("--output_dir", default="train_output", help="default: train_output")
    add("--hparams_seed", type=int, default=0, help="0 gives the default hyperparameters")
    add("--trial_seed", type=int, default=0, help="sets the splits")
    add("--seed", type=int, default=0, help="sets everything else")
    flags.add_flags(parser, without=_NOT_SHARED)
    arguments = parser.parse(argv)
    sweep = read_sweep(**flags.overrides(arguments))

    from oodbench.compute.hardware import tune_process
    from oodbench.jobs.single_run import train_one

    tune_process()
    interruption.stop_on(signal.SIGINT, signal.SIGTERM)
    state = train_one(sweep, arguments.hparams_seed, arguments.trial_seed, arguments.seed)
    print(f"The run in {sweep.folder} {'is done' if state == 'done' else 'diverged'}.")
    return 0 if state == "done" else 1


if __name__ == "__main__":
    cli.run(main)
