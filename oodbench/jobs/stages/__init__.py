"""The kinds of job, one per file. Each imports its own libraries when it runs, so that planning needs no torch."""

from typing import Any

from oodbench.jobs.stages.base import Stage
from oodbench.jobs.stages.diffusion import DIFFUSION
from oodbench.jobs.stages.dsi import DSI
from oodbench.jobs.stages.expansion import EXPANSION
from oodbench.jobs.stages.features import FEATURES
from oodbench.jobs.stages.halving import HALVING
from oodbench.jobs.stages.posthoc import POSTHOC
from oodbench.jobs.stages.prepare import PREPARE
from oodbench.jobs.stages.select import SELECT
from oodbench.jobs.stages.train import TRAIN
from oodbench.jobs.stages.transfer import TRANSFER

STAGES: dict[str, Stage[Any]] = {
    stage.name: stage
    for stage in (PREPARE, FEATURES, DIFFUSION, HALVING, TRAIN, EXPANSION, SELECT, TRANSFER, DSI, POSTHOC)
}
"""A job needs only jobs of earlier stages."""
