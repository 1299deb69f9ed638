"""A process of the local pool. It runs one job after another, so libraries are imported once.

Jobs arrive on standard input and replies leave on standard output, one JSON object a line.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from oodbench.compute import interruption
from oodbench.core import progress
from oodbench.core.memory import spare_lasting_objects
from oodbench.jobs.execution import execute_logged
from oodbench.jobs.graph import Job, Runtime

_SECONDS_BETWEEN_REPORTS = 0.5


def main() -> None:
    progress.set_up_output()
    spare_lasting_objects()
    interruption.stop_on(signal.SIGTERM)
    requests_file, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: SimpleQueue[dict[str, Any]] = SimpleQueue()
    last_report = 0.0

    def read_requests() -> None:
        for line in requests_file:
            requests.put(json.loads(line))
        os._exit(0)  # The launcher is done or dead, and nothing may outlive it.

    def report(fraction: float) -> None:
        nonlocal last_report
        if time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
            last_report = time.monotonic()
            replies.write(json.dumps({"progress": fraction}) + "\n")

    threading.Thread(target=read_requests, daemon=True).start()
    progress.listeners.append(report)
    while not interruption.requested():
        request = requests.get()
        error = execute_logged(Job(**request["job"]), Path(request["root"]), Runtime(**request["runtime"]))
        replies.write(json.dumps({"error": error}) + "\n")


if __name__ == "__main__":
    try:
        main()
    except interruption.Interrupted, BrokenPipeError:
        sys.stderr.flush()
    os._exit(0)
