"""Stored outputs, which fail a test when code changes its results and keeps its revision.

Job ids hash the revision, so without a new one a user's folder would mix old results with new ones.
To store outputs under a new name or a raised revision, run the failing test with OODBENCH_REFRESH=1.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from oodbench.core.files import read_json, write_text

REFRESH = "OODBENCH_REFRESH"


def check_outputs(path, name, revision, outputs, rtol=1e-6, atol=1e-9):
    """Compare `outputs`, a dict of numbers or arrays, with the entry `name` in the JSON file at `path`."""
    outputs = {key: np.asarray(values, float).ravel().tolist() for key, values in outputs.items()}
    assert outputs and all(np.isfinite(values).all() for values in outputs.values()), f"{name} needs finite outputs"
    stored = _read(path).get(name)
    if stored and revision < stored["revision"]:
        pytest.fail(f"{name}'s revision fell from {stored['revision']} to {revision}; old runs would pass for new ones")
    if stored and revision == stored["revision"]:
        if changed := _differences(stored["outputs"], outputs, rtol, atol):
            pytest.fail(
                f"{name}'s results changed, and its revision is still {revision}. If that is meant, raise `revision` "
                f"by one in the class whose code changed, add a line to CHANGELOG.md, and run this test with "
                f"{REFRESH}=1.\n" + "\n".join(changed)
            )
    elif os.environ.get(REFRESH) == "1":
        _store(path, name, revision, outputs)
    else:
        pytest.fail(f"{path.name} has no outputs for revision {revision} of {name}; run this test with {REFRESH}=1")


def _differences(stored, outputs, rtol, atol):
    def same(old, new):
        return old is not None and new is not None and len(old) == len(new) and np.allclose(new, old, rtol, atol)

    pairs = {key: (stored.get(key), outputs.get(key)) for key in stored | outputs}
    return [f"{key}: was {old}, is {new}" for key, (old, new) in pairs.items() if not same(old, new)]


def _read(path):
    return read_json(path) if path.exists() else {}


def _store(path, name, revision, outputs):
    rounded = {key: [float(f"{value:.10g}") for value in values] for key, values in outputs.items()}
    with FileLock(Path(tempfile.gettempdir(), f"oodbench-{path.name}.lock")):  # Tests may run in parallel.
        entries = _read(path) | {name: {"revision": revision, "outputs": rounded}}
        lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
        write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
