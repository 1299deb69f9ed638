"""The sweep file: its keys, their defaults, and reading it."""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from oodbench.core.errors import Unknown, UserError, unknown
from oodbench.core.settings import Settings
from oodbench.datasets.corruptions import Corruption
from oodbench.dsi.settings import Variant
from oodbench.jobs.resources import SlurmSettings
from oodbench.results.posthoc import AS_TRAINED
from oodbench.results.protocol import DEFAULT_DELTA, Distance, Precision, Task, VariationSamples

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
Names = Annotated[list[str], Field(min_length=1)]
_LARGEST_EXPONENT, _SMALLEST_MEANT_EXPONENT = 30, 0.1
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
        if exponents := self.log10_uniform or self.log2_uniform:
            kind, base = ("log10_uniform", 10) if self.log10_uniform else ("log2_uniform", 2)
            low, high = exponents
            # Exponents that are small, positive and far apart are the values themselves, as in [1e-5, 1e-3].
            if max(-low, high) > _LARGEST_EXPONENT or (0 < 3 * low <= high and low <= _SMALLEST_MEANT_EXPONENT):
                raise ValueError(f"{kind} takes exponents, so {exponents} means {base}^{low:g} to {base}^{high:g}")
        return self

    def extremes(self) -> list[Any]:
        powers = [10**end for end in self.log10_uniform or ()] + [2**end for end in self.log2_uniform or ()]
        return self.choice or self.uniform or powers


class Search(Settings):
    hparams: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Range] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)


class RowSettings(Search):
    algorithm: str = "ERM"
    steps: int | None = Field(None, ge=1)


class VariationSettings(Settings):
    delta: float = Field(DEFAULT_DELTA, ge=0)
    r0: float | None = Field(None, ge=0)
    distance: Distance = "total_variation"
    samples: VariationSamples = "validation"
    expansion: bool = False


def _flag(default: Any, help_text: str, **limits: Any) -> Any:
    """A key with a description is also a flag of the commands."""
    return Field(default, description=help_text, **limits)


class Sweep(Search):
    name: str = "sweep"
    datasets: Names = _flag(..., "registered names, domain/class/image folders or CSV files")
    dataset_options: dict[str, Any] = Field(default_factory=dict)
    algorithms: Names = _flag(["ERM"], "each is a row; append +SWAD for weight averaging")
    rows: dict[str, RowSettings] = Field(default_factory=dict)
    hparams: dict[str, Any] = _flag({}, "fixed hyperparameters, as a JSON object")
    per_algorithm: dict[str, Search] = Field(default_factory=dict)
    per_dataset: dict[str, Search] = Field(default_factory=dict)
    plugins: list[str] = _flag([], "Python files with your own algorithms, datasets, post-hoc methods or rules")

    split: Literal["leave_one_out", "single_source", "fixed", "all"] = _flag(
        "leave_one_out", "which domains are trained on"
    )
    test_envs: list[int | str] = _flag([], "held-out domains, by position or name")
    train_envs: list[int | str] = _flag([], "the sources of a single_source or fixed split")
    validation_envs: list[int | str] = _flag([], "domains that are never trained on, for the rule validation_domain")
    task: Task = _flag("domain_generalization", "domain_adaptation also shows training some unlabelled test images")
    uda_holdout_fraction: float = _flag(0.0, "of a test domain's in-split, set aside unlabelled", ge=0, lt=1)
    holdout_fraction: float = _flag(0.2, "of each domain", gt=0, lt=1)
    n_hparams: int | None = _flag(None, "hyperparameter draws (default: 20); draw 0 is the defaults", ge=1)
    n_hparams_from: int = _flag(0, "the first draw", ge=0)
    prune: Literal["halving"] | None = _flag(None, "stop each cell's weakest draws early")
    repeats: int = _flag(1, "of each run, with other seeds", ge=1)
    n_trials: int = _flag(3, "each has its own splits and draws", ge=1)
    seed: int = _flag(0, "any other value changes every run's seed", ge=0)

    steps: int | None = _flag(None, "of training (default: the dataset's)", ge=1)
    checkpoint_freq: int | None = _flag(None, "steps between evaluations (default: the dataset's)", ge=1)
    first_checkpoint: int = _flag(0, "earlier steps are not evaluated", ge=0)
    precision: Precision = _flag("auto", "auto is bf16 where it is native")
    max_test_images: int | None = _flag(None, "score only so many of each in-split", ge=1)
    max_validation_images: int | None = _flag(None, "score only so many of each out-split", ge=1)
    score_training_splits: bool = _flag(False, "also score the training in-splits")
    keep_checkpoints: Literal["none", "selectable", "all"] = _flag("selectable", "the weights that stay on disk")

    selection: Names | None = _flag(None, "the rules that pick each cell's model")
    metric: str | None = _flag(None, "what the rules maximise and the tables show (default: the dataset's)")
    baseline: str | None = _flag(None, "the row that the tables compare the others with")
    variation: VariationSettings = Field(default_factory=VariationSettings)
    dsi: dict[str, Variant] = Field(default_factory=dict)
    posthoc: dict[str, dict[str, Any]] = Field(default_factory=dict)

    data_dir: str | None = _flag(None, "the folder that holds the datasets")
    output_dir: str | None = _flag(None, "for the results (default: results/<sweep name>)")
    cache_dir: str | None = _flag(None, "for decoded images (default: $OODBENCH_CACHE_DIR or ~/.cache/oodbench)")
    command_launcher: Launcher = _flag("local", "where the jobs run")
    workers: int | None = _flag(None, "jobs at once on this machine", ge=1, le=1024)
    jobs_per_gpu: int = _flag(1, "jobs at once on each GPU", ge=1, le=64)
    tracking: list[Literal["tensorboard", "wandb"]] = _flag([], "where to log each run as it trains")
    snapshot_seconds: float = _flag(300, "the most work that a killed job loses", ge=0)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.keep_checkpoints == "none" and (
            self.dsi or self.posthoc or self.corruption or self.variation.expansion
        ):
            raise ValueError(
                "post-hoc methods, corruptions and the expansion function need checkpoints, but none are kept"
            )
        if self.train_envs and self.split not in ("single_source", "fixed"):
            raise ValueError("train_envs picks the sources of split = 'single_source' or 'fixed'")
        if self.test_envs and self.split == "all":
            raise ValueError("split = 'all' has no test domain; leave test_envs out, or use split = 'fixed'")
        if self.task == "domain_adaptation" and not self.uda_holdout_fraction:
            raise ValueError("domain_adaptation needs unlabelled images; set uda_holdout_fraction, such as to 0.5")
        if (self.uda_holdout_fraction or self.corruption) and self.split == "all":
            raise ValueError("uda_holdout_fraction and corruption concern a test domain, and split = 'all' has none")
        if any(not name.strip() for name in (*self.dsi, *self.posthoc, *self.rows)):
            raise ValueError("a row or a post-hoc variant needs a name")
        if twins := (self.dsi.keys() & self.posthoc.keys()) | (self.rows.keys() & set(self.plain_algorithms)):
            raise ValueError(f"the name {min(twins)!r} is used twice")
        for name, table in self.posthoc.items():
            if not isinstance(table.get("method"), str):
                raise ValueError(f"posthoc.{name} needs a method")
        return self

    @property
    def plain_algorithms(self) -> list[str]:
        """Those that are a row under their own name."""
        return [] if self.rows and "algorithms" not in self.model_fields_set else list(dict.fromkeys(self.algorithms))

    @cached_property
    def corruption(self) -> Corruption | None:
        if (stated := self.dataset_options.get("corruption")) is None:
            return None
        if not isinstance(stated, dict):
            raise UserError("dataset_options.corruption should be a table of kind and severity")
        return Corruption.parse(stated, "dataset_options.corruption")

    @cached_property
    def variants(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """Each post-hoc variant's method, and the rest of its table."""
        tables = {name: {**own.model_dump(exclude_unset=True), "method": "dsi"} for name, own in self.dsi.items()}
        if self.corruption:  # The model alone, too, must be scored again on the corrupted images.
            tables = {AS_TRAINED: {"method": "as_trained"}, **tables}
        return {
            name: (table["method"], {key: value for key, value in table.items() if key != "method"})
            for name, table in (tables | self.posthoc).items()
        }

    @property
    def rules(self) -> list[str]:
        return list(dict.fromkeys(self.selection or ["validation"]))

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
    if "steps" in overrides and isinstance(values.get("rows"), dict):
        for label, row in values["rows"].items():
            if isinstance(row, dict) and "steps" not in overrides.get("rows", {}).get(label, {}):
                row.pop("steps", None)
    with spotting_misplaced_keys():
        sweep = Sweep.parse(values)
    # An overriding value holds for every dataset, algorithm and row, whatever the file says of single ones.
    pinned = overrides.get("hparams", {})
    for group in ("per_dataset", "per_algorithm", "rows"):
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
