"""The sweep file: its keys, their defaults, and reading it."""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from oodbench.core.errors import Unknown, UserError, unknown
from oodbench.core.settings import Settings
from oodbench.dsi.settings import Variant
from oodbench.jobs.resources import SlurmSettings
from oodbench.results.protocol import Distance, Precision, VariationSamples
from oodbench.results.rules import RuleName, RuleSettings

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
Names = Annotated[list[str], Field(min_length=1)]
Launcher = Literal["local", "multi_gpu", "slurm", "dummy"]


class Range(Settings):
    uniform: Interval | None = None
    log10_uniform: Interval | None = None
    log2_uniform: Interval | None = None
    choice: Annotated[list[Any], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError(f"give exactly one of {', '.join(type(self).model_fields)}")
        interval = self.uniform or self.log10_uniform or self.log2_uniform
        if interval and interval[0] >= interval[1]:
            raise ValueError(f"the range {interval} is empty; put a fixed value under hparams")
        return self


class Search(Settings):
    hparams: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Range] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)


class VariationSettings(RuleSettings):
    distance: Distance = "total_variation"
    samples: VariationSamples = "validation"
    expansion: bool = False


class Sweep(Search):
    name: str = "sweep"
    datasets: Names
    dataset_options: dict[str, Any] = Field(default_factory=dict)
    algorithms: Names = Field(["ERM"])
    per_algorithm: dict[str, Search] = Field(default_factory=dict)
    per_dataset: dict[str, Search] = Field(default_factory=dict)
    plugins: list[str] = Field(default_factory=list)

    split: Literal["leave_one_out", "single_source"] = "leave_one_out"
    test_envs: list[int | str] = Field(default_factory=list)
    train_envs: list[int | str] = Field(default_factory=list)
    holdout_fraction: float = Field(0.2, gt=0, lt=1)
    n_hparams: int | None = Field(None, ge=1)
    n_hparams_from: int = Field(0, ge=0)
    repeats: int = Field(1, ge=1)
    n_trials: int = Field(3, ge=1)
    seed: int = Field(0, ge=0)

    steps: int | None = Field(None, ge=1)
    checkpoint_freq: int | None = Field(None, ge=1)
    first_checkpoint: int = Field(0, ge=0)
    precision: Precision = "auto"
    max_test_images: int | None = Field(None, ge=1)
    max_validation_images: int | None = Field(None, ge=1)
    score_training_splits: bool = False
    keep_checkpoints: Literal["none", "selectable", "all"] = "selectable"

    selection: Annotated[list[RuleName], Field(min_length=1)] | None = None
    variation: VariationSettings = Field(default_factory=VariationSettings)
    dsi: dict[str, Variant] = Field(default_factory=dict)

    data_dir: str | None = None
    output_dir: str | None = None
    cache_dir: str | None = None
    command_launcher: Launcher = "local"
    workers: int | None = Field(None, ge=1, le=1024)
    jobs_per_gpu: int = Field(1, ge=1, le=64)
    snapshot_seconds: float = Field(300, ge=0)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.keep_checkpoints == "none" and (self.dsi or self.variation.expansion):
            raise ValueError("DSI and the expansion function need checkpoints, but keep_checkpoints is 'none'")
        if self.train_envs and self.split != "single_source":
            raise ValueError("train_envs picks the sources of split = 'single_source'")
        if "" in self.dsi:
            raise ValueError("a DSI variant needs a name")
        return self

    @property
    def rules(self) -> list[RuleName]:
        return list(dict.fromkeys(self.selection or ["validation"]))

    @property
    def rule_settings(self) -> dict[str, Any]:
        return self.variation.model_dump(include=set(RuleSettings.model_fields))

    @property
    def folder(self) -> Path:
        return Path(self.output_dir or Path("results", self.name)).expanduser().absolute()


def read_sweep(file: str | Path | None = None, **overrides: Any) -> Sweep:
    """A TOML file or the name of a bundled sweep, with any keys overridden."""
    values = merged(_read_file(Path(file)) if file else {}, overrides)
    if "datasets" not in values and values.keys() <= Sweep.model_fields.keys():
        raise UserError(
            f"{file} needs the key datasets, above its first [table]"
            if file
            else "give a sweep file right after the command, or --dataset with a name or your own folder"
            + " (--data_dir only says where named datasets are)" * ("data_dir" in values)
        )
    with spotting_misplaced_keys():
        sweep = Sweep.parse(values)
    # An overriding value holds for every dataset and algorithm, whatever the file says of single ones.
    pinned = overrides.get("hparams", {})
    for group in ("per_dataset", "per_algorithm"):
        for owner, own in getattr(sweep, group).items():
            also_overriding = overrides.get(group, {}).get(owner, {})
            for table in Search.model_fields:
                for name in pinned.keys() - also_overriding.get(table, {}).keys():
                    getattr(own, table).pop(name, None)
    return sweep


@contextmanager
def spotting_misplaced_keys() -> Iterator[None]:
    """TOML puts a key into whichever table was opened last."""
    try:
        yield
    except Unknown as error:
        if error.kind in ("key", "hyperparameter") and error.name in Sweep.model_fields:
            error.hinted(f"The sweep's own {error.name} goes above the file's first [table].")
        raise


def merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_tables else value
    return result


def _read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise UserError(f"the sweep file {path} does not exist")
        bundled = {file.stem: file for file in Path(str(files("oodbench.sweeps"))).glob("*.toml")}
        if path.name not in bundled:
            raise unknown("sweep", path.name, bundled)
        path = bundled[path.name]
    try:
        values = {"name": path.stem, **tomllib.loads(path.read_text(encoding="utf-8-sig"))}
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    if isinstance(values.get("plugins"), list):
        values["plugins"] = [str(path.parent / name) if isinstance(name, str) else name for name in values["plugins"]]
    return values
