"""A DSI variant's denoisers on one dataset: the domains that each is fitted to, and the weights that are given."""

from pathlib import Path
from typing import Any

from oodbench.core.errors import UserError, unknown
from oodbench.core.extras import require_extra
from oodbench.diffusion.weights import denoiser_checksum, refuse_sdxl
from oodbench.dsi.settings import CHANGE_NO_RESULT, ORIGINAL, SOURCES, Cascade, Variant
from oodbench.jobs.planning.dataset_plan import DatasetPlan
from oodbench.jobs.planning.holdouts import Holdout, indices

POOLED = "pooled"


class SourceModels:
    def __init__(self, plan: DatasetPlan, variant: Variant) -> None:
        self._plan = plan
        values = variant.model_dump(exclude_unset=True)
        values["models"] = {source: _absolute(model) for source, model in variant.models.items()}
        if pretrained := values["denoiser"].get("pretrained"):
            values["denoiser"]["pretrained"] = _absolute(pretrained)
        self.variant = Variant.parse(values)
        """With absolute paths, for jobs that start elsewhere."""
        self._whole = self._whole_groups()
        for holdout in plan.holdouts if variant.models else ():
            self.groups(holdout)  # Refuses a leak before any model is fetched.
        if variant.denoiser.kind == "stable_diffusion" and plan.read_data:  # Before gigabytes are fetched.
            require_extra("stable-diffusion", "Stable Diffusion")
        self.given = {source: self._checksum(model) for source, model in self.variant.models.items()}
        pretrained = getattr(self.variant.denoiser, "pretrained", None)
        self.pretrained = self._checksum(pretrained) if pretrained else None

    def groups(self, holdout: Holdout) -> dict[str, list[int]]:
        """The training domains of each source model, by the model's name."""
        present = {name: [env for env in group if env in holdout.train_envs] for name, group in self._whole.items()}
        groups = {name: envs for name, envs in present.items() if envs}
        for source in self.variant.models:
            # A given model has seen all of its group, whichever part of it this holdout trains on.
            if not holdout.auxiliary and source in groups and groups[source] != self._whole[source]:
                raise UserError(
                    f"the supplied model {source} would serve {self._plan.describe(holdout)},"
                    " whose test domain it may have seen"
                )
        return groups

    def denoiser_determinants(self) -> dict[str, Any]:
        settings = self.variant.denoiser.model_dump(exclude_defaults=True, exclude={"gradient_checkpointing"})
        return settings | {"pretrained": self.pretrained}

    def determinants(self) -> list[Any]:
        """What the variant's results depend on, whatever their row, target and trial."""
        left_out = {"denoiser", "models", "exhaustive", *CHANGE_NO_RESULT}
        settings = self.variant.model_dump(exclude_defaults=True, exclude=left_out)
        return [settings, self.denoiser_determinants(), self.given]

    def _whole_groups(self) -> dict[str, list[int]]:
        """Before the test domain is taken out. Ungrouped domains stand alone."""
        plan, variant = self._plan, self.variant
        whole: dict[str, list[int]]
        if variant.groups == POOLED:
            whole = {POOLED: sorted({env for holdout in plan.holdouts for env in holdout.train_envs})}
        else:
            stated = (
                [] if isinstance(variant.groups, str) else [indices(plan.dataset, [*own]) for own in variant.groups]
            )
            grouped = [env for group in stated for env in group]
            if len(grouped) != len(set(grouped)):
                raise UserError("a domain is in two of DSI's groups")
            every = sorted([*stated, *([env] for env in range(len(plan.names)) if env not in grouped)])
            whole = {"+".join(plan.names[env] for env in group): group for group in every}
            if reserved := set(whole) & {ORIGINAL, SOURCES}:
                raise UserError(f"DSI uses the name {min(reserved)!r} itself; rename that domain, or group it")
        if strangers := variant.models.keys() - whole.keys():
            raise unknown("source model", min(strangers), whole)
        for members in [variant.members, *variant.choose.members]:
            Cascade(members=members).check_members(list(whole))
        return whole

    def _checksum(self, model: str) -> str:
        refuse_sdxl(Path(model), model)  # A dry run can tell too, where it is a folder.
        return denoiser_checksum(model) if self._plan.read_data else model


def _absolute(model: str) -> str:
    """A folder's absolute path, or a hub id as it is."""
    path = Path(model).expanduser()
    if not path.is_dir() and (model.startswith((".", "/", "~")) or model.count("/") != 1):
        raise UserError(f"the model {model} is neither a folder nor a hub id of the form owner/name")
    return str(path.absolute()) if path.is_dir() else model
