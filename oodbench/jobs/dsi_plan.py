"""The diffusion, select, transfer and dsi jobs that follow one algorithm's runs."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from oodbench.core.errors import UserError, unknown
from oodbench.core.hashing import digest, model_checksum, seed_hash
from oodbench.diffusion.settings import MAX_EXACT_BYTES
from oodbench.dsi.settings import ORIGINAL, SOURCES, Cascade, Variant
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.dataset_plan import DatasetPlan, Holdout
from oodbench.results.rules import tuning_part

POOLED = "pooled"


def dsi_jobs(plan: DatasetPlan, holdout: Holdout, target: int, runs: Sequence[Job], prepare: Job) -> Iterator[Job]:
    """`runs` are the candidates for one algorithm, protocol, target and trial. Shared jobs repeat."""
    sweep, first = plan.sweep, runs[0].spec
    data = runs[0].data
    where = f"{plan.describe(holdout)}, trial {first['trial_seed']}"
    if sweep.split == "single_source":
        where += f", to {plan.names[target]}"
    spec: dict[str, Any] = {
        "target": target,
        "rules": sorted(sweep.rules),
        "settings": sweep.rule_settings,
    }
    needs = [run.key for run in runs]
    select = Job("select", digest("select", spec, sorted(needs)), f"{first['algorithm']} on {where}", spec, data, needs)
    yield select

    for name, variant in sweep.dsi.items():
        fits = {
            source: _diffusion_job(plan, variant, source, envs, prepare, data)
            for source, envs in _groups(plan, variant, holdout).items()
        }
        supplied = {source: _absolute(variant.models[source]) for source in fits if source in variant.models}
        needs = [select.key, *(job.key for source, job in fits.items() if source not in supplied)]
        yield from (job for job in fits.values() if job.key in needs)
        tuned = len(variant.settings(list(fits))) > 1
        identity = {
            "target": target,
            "train_envs": holdout.train_envs,
            "selection": select.key,
            "tuning_parts": sorted({tuning_part(rule) for rule in sweep.rules if tuned}),
            "sources": [
                [source, digest(_model_identity(supplied[source]), job.id) if source in supplied else job.id]
                for source, job in fits.items()
            ],
        }
        variant_id = digest(variant.model_dump(exclude={"denoiser", "models", "groups", "shards"}))
        located = {**variant.model_dump(exclude_unset=True), "denoiser": _denoiser(variant), "models": supplied}
        spec = {**identity, "variant": located, "algorithm": first["algorithm"], "protocol": first["protocol"]}
        label = f"{first['algorithm']} with {name} on {where}"
        keys = []
        for number in range(variant.shards):
            share = {"shard": number, "n_shards": variant.shards}
            shard_id = digest("transfer", identity, variant_id, share)
            shard_label = f"{label}, shard {number}" if variant.shards > 1 else label
            shard = Job("transfer", shard_id, shard_label, spec | share, data, needs)
            keys.append(shard.key)
            yield shard
        spec |= {
            "classes": list(plan.contents(first["trial_seed"]).classes),
            "name": name,
            "search": _variant_identity(variant),
            "rules": sweep.rules,
            "trial_seed": first["trial_seed"],
            "test_envs": holdout.test_envs,
        }
        yield Job("dsi", digest("dsi", name, keys), label, spec, data, keys)


def _groups(plan: DatasetPlan, variant: Variant, holdout: Holdout) -> dict[str, list[int]]:
    """The training domains of each source model, by the model's name. Ungrouped domains stand alone."""
    groups: dict[str, list[int]]
    whole: dict[str, list[int]]
    if variant.groups == POOLED:
        ever_trained_on = {env for other in plan.holdouts() if not other.auxiliary for env in other.train_envs}
        groups, whole = {POOLED: holdout.train_envs}, {POOLED: sorted(ever_trained_on)}
    else:
        stated = [] if isinstance(variant.groups, str) else [plan.indices(list(group)) for group in variant.groups]
        grouped = [env for group in stated for env in group]
        if len(grouped) != len(set(grouped)):
            raise UserError("a domain is in two of DSI's groups")
        every = sorted([*stated, *([env] for env in range(len(plan.names)) if env not in grouped)])
        whole = {"+".join(plan.names[env] for env in group): group for group in every}
        present = {name: [env for env in group if env in holdout.train_envs] for name, group in whole.items()}
        groups = {name: envs for name, envs in present.items() if envs}
        if reserved := set(whole) & {ORIGINAL, SOURCES}:
            raise UserError(f"DSI uses the name {min(reserved)!r} itself; rename that domain, or group it")
    for source in variant.models:
        if source not in whole:
            raise unknown("source model", source, whole)
        # A supplied model has seen all of its group, whichever part of it this holdout trains on.
        if source in groups and groups[source] != whole[source]:
            raise UserError(
                f"the supplied model {source} would serve {plan.describe(holdout)}, whose test domain it may have seen"
            )
    for members in [variant.members, *variant.choose.members]:
        Cascade(members=members).check_members(list(whole))
    return groups


def _diffusion_job(
    plan: DatasetPlan, variant: Variant, source: str, envs: list[int], prepare: Job, data: dict[str, Any]
) -> Job:
    """It depends on its own domains' in-splits, and on no target or algorithm."""
    dataset, denoiser, trial_seed = plan.dataset, variant.denoiser, data["trial_seed"]
    domains = [domain for env, domain in enumerate(plan.contents(trial_seed).domains) if env in envs]
    if denoiser.kind == "stable_diffusion" and dataset.channels != 3:
        raise UserError(f"Stable Diffusion needs RGB images, which {dataset.name}'s are not")
    if denoiser.kind == "stable_diffusion" and plan.read_data and not all(map(find_spec, ["transformers", "peft"])):
        raise UserError("Stable Diffusion needs transformers and peft: install oodbench's stable-diffusion extra")
    size = denoiser.image_size or dataset.image_size
    if denoiser.kind == "ddpm" and not denoiser.pretrained and size % 2 ** (len(denoiser.widths) - 1):
        raise UserError(
            f"a ddpm of {len(denoiser.widths)} widths cannot halve {size} pixels evenly; set its image_size"
        )
    stored = sum(map(len, domains)) * size**2 * dataset.channels
    if denoiser.kind == "exact" and stored * (1 - plan.sweep.holdout_fraction) > MAX_EXACT_BYTES:
        raise UserError(
            f"the exact denoiser of {source} would hold over {MAX_EXACT_BYTES >> 30} GiB; lower its image_size"
        )
    spec = {"envs": envs, "seed": seed_hash("diffusion", envs, trial_seed), "precision": plan.sweep.precision}
    images = [dataset.name, [domain.fingerprint for domain in domains], dataset.image_size, data["holdout_fraction"]]
    job_id = digest("diffusion", spec, _denoiser_identity(variant), images)
    label = f"{denoiser.kind} on {dataset.name} {source}, trial {trial_seed}"
    return Job("diffusion", job_id, label, {**spec, "denoiser": _denoiser(variant)}, data, [prepare.key])


def _variant_identity(variant: Variant) -> str:
    """What a variant's results depend on, whatever their algorithm, target and trial."""
    models = {source: _model_identity(str(Path(model).expanduser())) for source, model in variant.models.items()}
    settings = variant.model_dump(exclude={"denoiser", "models", "shards", "exhaustive"})
    return digest(settings, _denoiser_identity(variant), models)


def _denoiser_identity(variant: Variant) -> dict[str, Any]:
    settings = variant.denoiser.model_dump(exclude={"gradient_checkpointing"})
    if settings.get("pretrained"):
        settings["pretrained"] = _model_identity(_absolute(settings["pretrained"]))
    return settings


def _denoiser(variant: Variant) -> dict[str, Any]:
    settings = variant.denoiser.model_dump(exclude_unset=True)
    return {**settings, "pretrained": _absolute(settings["pretrained"])} if settings.get("pretrained") else settings


def _absolute(model: str) -> str:
    """A folder's absolute path, or a hub id as it is."""
    path = Path(model).expanduser()
    if not path.is_dir() and (model.startswith((".", "/", "~")) or model.count("/") != 1):
        raise UserError(f"the model {model} is neither a folder nor a hub id of the form owner/name")
    return str(path.absolute()) if path.is_dir() else model


def _model_identity(model: str) -> str:
    return model_checksum(Path(model)) if Path(model).is_dir() else model
