"""Each feature's variation on the training domains beside its variation on all of them.

This reads the test domain's labels, so it is stored where no selection rule looks.
"""

from collections.abc import Sequence
from pathlib import Path

import torch

from oodbench.compute.tensor_files import save_tensors
from oodbench.core import layout
from oodbench.datasets.trial import TrialData
from oodbench.results.parts import scored_split
from oodbench.results.records import Run
from oodbench.training.evaluation import Scored, largest_domains, measure_domains, pooled, score
from oodbench.training.features import feature_cache
from oodbench.training.models import Classifier
from oodbench.training.runner import Runner
from oodbench.variation import sup_variation


def measure_expansion(run: Run, data: TrialData, folder: Path) -> None:
    """At the run's last checkpoint, with the bandwidth of the training domains for both figures."""
    classifier = Classifier(layout.checkpoint(run.folder, run.checkpoints[-1].step))
    cache = feature_cache(classifier.blueprint, data)
    runner = Runner(classifier.algorithm, on_embeddings=cache is not None)
    protocol, distance = run.protocol, run.protocol.variation_distance

    def scored(envs: Sequence[int], tested: bool) -> list[Scored]:
        """The test domain gives the same split as the others, or its smaller cells would pass for a shift."""
        if protocol.variation_samples == "training":
            chosen = {env: data.split(env).inside for env in envs}
        else:
            chosen = {env: scored_split(data, env, protocol, tested).outside for env in envs}
        return [score(runner, data, env, chosen[env], True, cache) for env in largest_domains(chosen)]

    training = scored(run.slot.train_envs, tested=False)
    splits = training + scored(run.slot.test_envs, tested=True)
    available = measure_domains(training, distance)
    measures = {
        "variation_available": available.variation,
        "variation_all": measure_domains(splits, distance, available.bandwidth).variation,
        "informativeness": available.informativeness,
        "sup_variation_lower_bound": torch.tensor([sup_variation(*pooled(training))]),
    }
    copies = {name: values.cpu().clone() for name, values in measures.items()}
    save_tensors(folder / layout.EXPANSION, copies, {"run_id": run.id, "samples": protocol.variation_samples})
