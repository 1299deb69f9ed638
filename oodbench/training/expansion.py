"""Each feature's variation on the training domains beside its variation on all of them.

This reads the test domain's held-out split, so it is stored where no selection rule looks.
"""

from pathlib import Path

import torch

from oodbench.compute.tensor_files import save_tensors
from oodbench.core import layout
from oodbench.datasets.trial import TrialData
from oodbench.results.parts import scored_split
from oodbench.results.records import Run
from oodbench.training.evaluation import measure_domains, pooled, score
from oodbench.training.models import Classifier
from oodbench.training.runner import Runner
from oodbench.variation import sup_variation


def measure_expansion(run: Run, data: TrialData, folder: Path) -> None:
    """At the run's last checkpoint, with the bandwidth of the training domains for both figures."""
    runner = Runner(Classifier(layout.checkpoint(run.folder, run.checkpoints[-1].step)).algorithm)
    protocol, distance = run.protocol, run.protocol.variation_distance
    envs = [*run.slot.train_envs, *run.slot.test_envs]
    splits = [score(runner, data, env, scored_split(data, env, protocol).outside, with_features=True) for env in envs]
    training = splits[: len(run.slot.train_envs)]
    available = measure_domains(training, distance)
    measures = {
        "variation_available": available.variation,
        "variation_all": measure_domains(splits, distance, available.bandwidth).variation,
        "informativeness": available.informativeness,
        "sup_variation_lower_bound": torch.tensor([sup_variation(*pooled(training))]),
    }
    copies = {name: values.cpu().clone() for name, values in measures.items()}
    save_tensors(folder / layout.EXPANSION, copies, {"run_id": run.id})
