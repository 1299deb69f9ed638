"""What planning checks of a run: its algorithm's demands, and its network against its dataset and length."""

from pathlib import Path
from weakref import WeakKeyDictionary

from oodbench.algorithms import Algorithm
from oodbench.algorithms.compatibility import fixed_features
from oodbench.algorithms.optimisation import setting
from oodbench.core.errors import UserError
from oodbench.hparams import Hparams
from oodbench.jobs.planning.row_plan import RowPlan
from oodbench.networks import check_backbone, has_frozen_backbone
from oodbench.networks.outline import outline
from oodbench.networks.prompts import prompts_by_class

_checked: WeakKeyDictionary[RowPlan, set[tuple]] = WeakKeyDictionary()


def check_run(row_plan: RowPlan, hparams: Hparams, n_domains: int, trial_seed: int) -> None:
    """Each set of values is checked once, for the first holdout that trains with it on so many domains."""
    if (values := (n_domains, *hparams.items())) not in (checked := _checked.setdefault(row_plan, set())):
        row_plan.kind.check(hparams, n_domains)
        _check_network(row_plan, hparams, trial_seed)
        checked.add(values)


def _check_network(row_plan: RowPlan, hparams: Hparams, trial_seed: int) -> None:
    plan, kind = row_plan.plan, row_plan.kind
    steps = row_plan.steps or plan.sweep.steps or plan.dataset.steps
    if hparams.get("tuning") == "lp_ft" and hparams["probe_steps"] >= steps:
        raise UserError(f"lp_ft would never fine-tune: probe_steps is {hparams['probe_steps']}, of {steps} steps")
    if has_frozen_backbone(hparams) and kind.acts_on is None:
        _rehearse(kind, hparams, max(2, kind.min_domains))
    if not plan.read_data:
        return
    backbone, dataset, cache_dir = hparams["backbone"], plan.dataset, Path(plan.dataset.ref.cache_dir)
    check_backbone(backbone, hparams["pretrained"], cache_dir)
    channels = dataset.channels + kind.extra_channels
    known = outline(backbone, hparams["pretrained"], channels, dataset.image_size, cache_dir)
    if kind.acts_on == "maps" and not known.has_stages:
        raise UserError(f"{kind.__name__} needs feature maps, which {backbone} does not expose")
    if setting(kind, hparams, "layer_decay") != 1 and not known.has_layers:
        raise UserError(f"layer_decay needs the order of the layers, which {backbone} does not state")
    if hparams.get("head_init") == "zero_shot":
        prompts_by_class(hparams, plan.contents(trial_seed).classes)


def _rehearse(kind: type[Algorithm], hparams: Hparams, n_domains: int) -> None:
    """For a plug-in that does not say what it acts on."""
    from oodbench.training.rehearsal import shapes_features

    if shapes_features(kind, hparams, n_domains) and hparams["tuning"] == "head":
        raise fixed_features(kind, ". If the penalty also trains the classifier, set acts_on = 'logits' in its class")
