"""What jobs ask of SLURM. None of it affects a job's identity."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from oodbench.core.settings import Settings

_MANAGED_OPTIONS = {
    "array",
    "dependency",
    "hold",
    "job-name",
    "no-requeue",
    "output",
    "error",
    "requeue",
    "signal",
    "wait",
    "wrap",
}
_GPU_OPTION = re.compile(r"gpu|^gres-flags$|^tres-")
_GPU_GRES = re.compile(r"(gres[:/])?(gpu|shard|mps)\b")
_NODE_OPTIONS = {"constraint", "prefer", "nodelist", "nodefile"}
_PARTITION_OPTIONS = {*_NODE_OPTIONS, "qos", "reservation", "gres", "exclusive"}
_DEFAULT_VARIABLES = {
    "partition": ["SBATCH_PARTITION"],
    "account": ["SBATCH_ACCOUNT"],
    "qos": ["SBATCH_QOS"],
    "wckey": ["SBATCH_WCKEY"],
    "reservation": ["SBATCH_RESERVATION"],
    "clusters": ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"],
}

Options = dict[str, str | int | bool]


class Resources(Settings):
    partition: str | None = Field(None, description="default: the site's")
    account: str | None = Field(None, description="default: the site's")
    gpus: int | None = Field(None, ge=0, le=1, description="default: one where a stage can use it and there are any")
    cpus: int = Field(4, ge=1, description="of each job")
    memory: str | None = Field(None, pattern=r"^\d+[KMGT]$", description="of each job, such as 32G")
    time: int = Field(240, ge=1, description="minutes; a job that needs longer saves its state and is requeued")
    pack: int = Field(1, ge=1, description="jobs that run one after another in one allocation")
    options: Options = Field(default_factory=dict)

    @model_validator(mode="after")
    def _safe_for_sbatch(self) -> Self:
        for name in self.options:
            if name.replace("_", "-") in _MANAGED_OPTIONS:
                raise ValueError(f"oodbench sets the sbatch option {name} itself")
            if not re.fullmatch(r"[a-z][a-z_-]*", name):
                raise ValueError(f"{name!r} is not the long name of an sbatch option, without its dashes")
        if any(not str(value).isprintable() for value in [self.partition, self.account, *self.options.values()]):
            raise ValueError("a value for sbatch should be one line")
        return self

    def stated(self) -> Options:
        """The options under sbatch's own names, with the partition and the account."""
        named = {name: value for name in ("partition", "account") if (value := getattr(self, name))}
        options = {name.replace("_", "-"): value for name, value in self.options.items()}
        return named | {"clusters" if name == "cluster" else name: value for name, value in options.items()}


class SlurmSettings(Resources):
    cpu_partition: str | None = Field(None, pattern=r"^[^\s]+$", description="for the stages that use no GPU")
    max_submitted: int = Field(1000, ge=2)
    """The most jobs of this sweep in the queue at once."""
    max_running: int = Field(256, ge=1)
    """Of one array."""
    max_timeouts: int = Field(20, ge=0)
    stages: dict[str, Resources] = Field(default_factory=dict)
    """A sweep file writes them as `[slurm.train]`."""

    @classmethod
    def _gather(cls, values: dict[str, Any]) -> dict[str, Any]:
        tables = {key: own for key, own in values.items() if key not in cls.model_fields and isinstance(own, dict)}
        rest = {key: own for key, own in values.items() if key not in tables}
        return {**rest, "stages": {**values.get("stages", {}), **tables}} if tables else values

    @model_validator(mode="after")
    def _on_one_cluster(self) -> Self:
        elsewhere = any(own.stated().get("clusters", self.cluster) != self.cluster for own in self.stages.values())
        if elsewhere or self.cluster == "all" or "," in (self.cluster or ""):
            raise ValueError("jobs cannot wait for jobs on another cluster, so name one cluster, in [slurm]'s options")
        return self

    @property
    def cluster(self) -> str | None:
        return str(name) if (name := self.stated().get("clusters")) else None

    def with_defaults_from(self, environment: Mapping[str, str]) -> dict[str, Any]:
        """As a plan stores them. The relay submits from another environment, and must make the same choices."""
        defaults = {
            option: environment[variable]
            for option, variables in _DEFAULT_VARIABLES.items()
            for variable in reversed(variables)
            if environment.get(variable) and option not in self.stated()
        }
        return self.model_dump(exclude_unset=True) | {"options": defaults | self.options}

    def for_stage(self, name: str, uses_gpu: bool, is_light: bool, site_has_gpus: bool) -> list[Resources]:
        """What to ask for, in order of preference: each is tried if the site refuses the one before.

        Their `options` say all about partition, account and GPUs, and `gpus` whether a GPU is among them.
        """
        own = self.stages.get(name, Resources())
        values = self.model_dump(include=set(Resources.model_fields)) | ({"cpus": 1, "pack": 50} if is_light else {})
        values |= own.model_dump(exclude_unset=True)
        shared = self.stated()
        sweep_has_gpus = _names_a_gpu(shared) or (site_has_gpus if self.gpus is None else self.gpus)
        has_gpu = (uses_gpu and sweep_has_gpus) if own.gpus is None else own.gpus
        if has_gpu or _names_a_gpu(own.stated()):
            choices = [_with_a_gpu((_without_gpus(shared) if _names_a_gpu(own.stated()) else shared) | own.stated())]
        else:
            # In a sweep without GPUs, what is shared was meant for the stages that could have used one.
            inherited = self._for_the_cpu(own, bool(sweep_has_gpus), is_main_work=uses_gpu and not sweep_has_gpus)
            choices = [options | own.stated() for options in inherited]
        choices = [{name: value for name, value in options.items() if value is not False} for options in choices]
        return [
            Resources.parse(values | {"options": options, "gpus": int(_names_a_gpu(options))})
            for position, options in enumerate(choices)
            if options not in choices[:position]
        ]

    def _for_the_cpu(self, own: Resources, sweep_has_gpus: bool, is_main_work: bool) -> list[Options]:
        """What a job without a GPU inherits. Options that pick nodes stay with the partition they were written for."""
        shared = _without_gpus(self.stated())
        if is_main_work:
            return [shared]
        anywhere = _without(shared, {"partition", *_PARTITION_OPTIONS})
        here = _without(shared, _NODE_OPTIONS) if sweep_has_gpus else shared
        if partition := own.stated().get("partition") or self.cpu_partition:
            first = here if partition == shared.get("partition") else anywhere
            return [options | {"partition": partition} for options in (first, shared)]
        beside_select = self.stages.get("select", Resources()).partition
        return [here, anywhere | {"partition": beside_select} if beside_select else anywhere, shared]


def _without(options: Options, names: set[str]) -> Options:
    return {name: value for name, value in options.items() if name not in names}


def _gres(options: Options) -> list[str]:
    return str(options["gres"]).split(",") if options.get("gres") else []


def _gpu_requests(options: Options) -> list[str]:
    counts = [str(value) for name, value in options.items() if name.startswith("gpus") and value is not False]
    return [*counts, *filter(_GPU_GRES.match, _gres(options))]


def _names_a_gpu(options: Options) -> bool:
    return any(request.rpartition(":")[2] != "0" for request in _gpu_requests(options))


def _with_a_gpu(options: Options) -> Options:
    return options if _gpu_requests(options) else options | {"gres": ",".join(["gpu:1", *_gres(options)])}


def _without_gpus(options: Options) -> Options:
    others = ",".join(request for request in _gres(options) if not _GPU_GRES.match(request))
    kept = {name: value for name, value in options.items() if name != "gres" and not _GPU_OPTION.search(name)}
    return kept | {"gres": others} if others else kept
