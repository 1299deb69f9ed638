"""A problem that any working algorithm learns: the class sets the colour, the domain adds a tint."""

import numpy as np
import torch

from oodbench import hparams
from oodbench.algorithms import ALGORITHMS, Algorithm, Batch
from oodbench.algorithms.erm import ERM
from oodbench.compute.snapshots import seed_everything
from oodbench.results.protocol import MIN_BF16_IMAGE_SIZE
from oodbench.training.models import Blueprint
from tests.helpers import dataset

BUILT_IN = [
    name for name in ALGORITHMS if ALGORITHMS[name].__module__.startswith("oodbench.") and ALGORITHMS[name].trains
]
DELAYS = ("anneal_iters", "burnin_iters", "iters", "linear_steps", "sma_start_iter")


def side_for(bf16):
    return MIN_BF16_IMAGE_SIZE if bf16 else 8


def toy_hparams(name, draw=0, at_once=False, **fixed):
    """The defaults or a draw for small images. `at_once` switches every delayed penalty on at step 1."""
    space = ALGORITHMS[name].search_space(dataset("ColoredMNIST"))
    early = {key: 1 for key in space if at_once and key.endswith(DELAYS)}
    return hparams.resolve(space, draw, 0, {"backbone": "cnn7", "batch_size": 12, **early, **fixed})


def build(name, values, n_domains=3, precision="fp32", seed=0):
    seed_everything(seed)
    return Blueprint(
        name, values, ["red", "green", "blue"], n_domains, 3, side_for(precision == "bf16"), precision
    ).build()


def plug_in(**members):
    """An instance of a new subclass with these methods. By default its objective is ERM's."""
    erm = build("ERM", toy_hparams("ERM"))
    return type("Mine", (Algorithm,), {"objective": ERM.objective, **members})(erm.task, dict(erm.hparams))


def toy_batch(step, n_domains=3, size=12, device="cpu", side=8):
    random = np.random.default_rng(step)
    labels = random.integers(3, size=n_domains * size)
    images = (
        0.3 * random.random((len(labels), 3, side, side))
        + 0.05 * np.repeat(range(n_domains), size)[:, None, None, None]
    )
    images[np.arange(len(labels)), labels] += 0.5
    return Batch(torch.from_numpy(images).float().to(device), torch.from_numpy(labels).to(device), n_domains, random)


def train(algorithm, steps):
    logs = []
    for step in range(algorithm.step, algorithm.step + steps):
        seed_everything(step)
        task, side = algorithm.task, side_for(algorithm.featurizer.bf16)
        logs.append(
            algorithm.update(toy_batch(step, task.n_domains, algorithm.hparams["batch_size"], task.device, side))
        )
    return logs


@torch.no_grad()
def accuracy(algorithm):
    batch = toy_batch(10**6, n_domains=1, size=96, device=algorithm.task.device)
    with algorithm.evaluating():
        return (algorithm.infer(batch.x)[1].argmax(dim=1) == batch.y).float().mean().item()
