"""Start-up, planning and status, from the demo's size to 50,000 jobs."""

import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.timing import module, print_header, print_row, timed
from oodbench.core import layout
from oodbench.jobs import read_sweep
from oodbench.jobs.bookkeeping import enter
from oodbench.jobs.planner import plan_sweep
from oodbench.results.markers import mark_done

ALGORITHMS = ["ERM", "CORAL", "GroupDRO", "IRM", "Mixup", "VREx", "DANN", "SelfReg", "CAD", "SagNet"]


def main() -> None:
    for arguments in (["--help"], ["launch", "demo", "--dry_run"]):
        print(f"sweep {' '.join(arguments)}: {timed(module('oodbench.sweep', *arguments)).seconds:.2f} s")
    print_header("Jobs", "`--dry_run`", "Plan and save", "`status`, none done", "`status`, all done")
    for n_hparams in (1, 50, 100, 250):
        with tempfile.TemporaryDirectory() as scratch:
            _measure(Path(scratch), n_hparams)


def _measure(scratch: Path, n_hparams: int) -> None:
    for number in range(4 * 2 * 5):
        path = scratch / f"data/domain{number % 4}/class{number // 4 % 2}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number, 0, 0)).save(path)
    file, out = scratch / "sweep.toml", scratch / "out"
    file.write_text(
        f"datasets = ['{scratch / 'data'}']\nalgorithms = {ALGORITHMS}\nn_trials = 5\nn_hparams = {n_hparams}\n"
    )
    dry_run = timed(module("oodbench.sweep", "launch", file, "--dry_run"))

    started = time.perf_counter()
    sweep = read_sweep(file, output_dir=str(out), cache_dir=str(scratch / "cache"))
    plan = plan_sweep(sweep)
    out.mkdir()
    enter(out, plan, {})
    planning = time.perf_counter() - started

    status = module("oodbench.sweep", "status", "--output_dir", out)
    fresh = timed(status)
    for name in (layout.RESULTS, layout.FEATURES):
        (scratch / name).touch()
    mark_done(scratch, [layout.RESULTS], {}, partial=False, stamped=False, request="")
    marker = (scratch / layout.DONE).read_bytes()
    for job in plan.jobs:
        (out / job.key).mkdir(parents=True)
        for name, content in [(layout.RESULTS, b""), (layout.FEATURES, b""), (layout.DONE, marker)]:
            (out / job.key / name).write_bytes(content)
    finished = timed(status)
    assert f"{len(plan.jobs) - 1} done" in finished.output
    print_row(
        f"{len(plan.jobs):,}",
        *(f"{seconds:.2f} s" for seconds in (dry_run.seconds, planning, fresh.seconds, finished.seconds)),
    )


if __name__ == "__main__":
    main()
