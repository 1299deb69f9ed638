"""The papers' accuracy tables."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from oodbench.core.wording import counted
from oodbench.networks import SMALL_CNNS
from oodbench.reports.sheets import POOLED, Cell, Sheet, Spread
from oodbench.reports.tables.fairness import unequal_hparams
from oodbench.reports.tables.table import Entry, Mark, Table
from oodbench.results.rules import RULES

SpreadName = Literal["stderr", "std"]
Line = tuple[str, str, str | None]
"""A rule, a row and perhaps a post-hoc variant."""
MISSING, INCOMPLETE = "X", "†"
_SPREADS = {"stderr": "the standard error, std/√n", "std": "the standard deviation"}
_MAX_NOTES = 24


class Estimate(NamedTuple):
    """One number of a table."""

    mean: float | None
    by_trial: dict[int, float]
    """Empty where the trials do not line up."""
    incomplete: bool

    @classmethod
    def of(cls, cell: Cell) -> "Estimate":
        return cls(fmean(cell.accuracies.values()) if cell.outcomes else None, cell.accuracies, bool(cell.gaps))

    @classmethod
    def average(cls, estimates: Sequence["Estimate"], incomplete: bool = False) -> "Estimate":
        means = [estimate.mean for estimate in estimates if estimate.mean is not None]
        if len(means) < len(estimates):
            return cls(None, {}, True)
        aligned = all(estimate.by_trial.keys() == estimates[0].by_trial.keys() for estimate in estimates)
        by_trial = {trial: fmean(e.by_trial[trial] for e in estimates) for trial in estimates[0].by_trial if aligned}
        return cls(fmean(means), by_trial, incomplete or any(estimate.incomplete for estimate in estimates))

    @classmethod
    def worst(cls, estimates: Sequence["Estimate"]) -> "Estimate":
        means = [estimate.mean for estimate in estimates if estimate.mean is not None]
        if len(means) < len(estimates):
            return cls(None, {}, True)
        return cls(min(means), {}, any(estimate.incomplete for estimate in estimates))

    def gain_over(self, base: "Estimate") -> float | None:
        """Over the trials that both have."""
        gains = [value - base.by_trial[trial] for trial, value in self.by_trial.items() if trial in base.by_trial]
        return fmean(gains) if gains else None

    def entry(self, spread: SpreadName, base: "Estimate | None" = None) -> Entry:
        if self.mean is None:
            return Entry(MISSING)
        width = getattr(Spread.of(self.by_trial.values()), spread) if self.by_trial else None
        text = f"{self.mean:.1f}" + ("" if width is None else f" ± {width:.1f}")
        return Entry(text + INCOMPLETE * self.incomplete, self._mark(base) if base else "")

    def _mark(self, base: "Estimate") -> Mark:
        gain = self.gain_over(base)
        if gain is None or gain <= 1e-9:
            return ""
        own, other = Spread.of(self.by_trial.values()).std, Spread.of(base.by_trial.values()).std
        return "⇑" if own is not None and other is not None and gain > own + other else "↑"


def row_estimates(sheet: Sheet, rule: str, row: str, variant: str | None = None) -> list[Estimate]:
    """Each column's, then their average."""
    estimates = [Estimate.of(sheet.cell(rule, row, variant, column)) for column in sheet.columns]
    return [*estimates, Estimate.average(estimates, incomplete=bool(sheet.absent_targets))]


def row_label(sheet: Sheet, rule: str, row: str, variant: str | None) -> str:
    if variant is None:
        return row
    return f"{row}*{_variant_suffix(sheet, rule, variant)}" if sheet.is_dsi(variant) else f"{row} + {variant}"


def _variant_suffix(sheet: Sheet, rule: str, variant: str) -> str:
    """The exact denoiser is not the paper's model, so it is always named."""
    exact = "exact" in _denoisers(sheet, variant)
    name = f"{variant}, exact" if exact and "exact" not in variant else variant
    return f" ({name})" if exact or len(sheet.variants(rule)) > 1 or not sheet.is_dsi(variant) else ""


def _denoisers(sheet: Sheet, variant: str) -> list[str]:
    found = (applied for group in sheet.groups for applied in group.posthoc.get(variant, ()))
    return sorted({applied.record["denoiser"] for applied in found if applied.method == "dsi"})


def _describe_variant(sheet: Sheet, variant: str) -> str:
    kinds = " and ".join(_denoisers(sheet, variant))
    if not kinds:
        return f"{variant}: no result yet"
    return f"the {kinds} denoiser" if kinds == variant else f"{variant}: the {kinds} denoiser"


def accuracy_table(sheet: Sheet, rule: str, spread: SpreadName) -> Table:
    """DomainBed's per-dataset table, which with DSI is that paper's Tables 1 to 4, 7 and 8."""
    variants, several = sheet.variants(rule), len(sheet.columns) > 1
    rows = [(rule, name, variant) for name in sheet.rows for variant in [None, *variants]]
    caption = f"{_describe(sheet, rows, spread)} Selected by {describe_rule(sheet, rule)}."
    if variants:
        starred = [_describe_variant(sheet, name) for name in variants if sheet.is_dsi(name)]
        signs = [f"* is with DSI ({'; '.join(starred)})"] * bool(starred)
        signs += ["+ is with a post-hoc method"] * (len(starred) < len(variants))
        caption += (
            f" {' and '.join(signs)}, whose settings the same rule chose. ↑ marks a gain, and ⇑ one larger than both"
            " rows' standard deviations together. Average Gain is the mean ± standard deviation over algorithms."
        )
    header = ["Algorithm", *map(sheet.label, sheet.columns), *["Avg", "Worst"] * several]
    table = Table(f"{sheet.title}: {rule} selection", caption, header)
    shown = len(sheet.columns) + several
    for row in sheet.rows:
        base = row_estimates(sheet, rule, row)
        for variant in [None, *variants]:
            estimates = row_estimates(sheet, rule, row, variant)
            entries = [
                own.entry(spread, other if variant else None) for own, other in zip(estimates, base, strict=True)
            ]
            worst = Estimate.worst(estimates)
            table.add(row_label(sheet, rule, row, variant), *entries[:shown], *[worst.entry(spread)] * several)
    for variant in variants:
        gains = [_average_gain(sheet, rule, variant, position) for position in range(shown)]
        table.add(f"Average Gain{_variant_suffix(sheet, rule, variant)}", *gains, *[""] * several)
    table.notes = _notes(sheet, rows)
    return table


def _average_gain(sheet: Sheet, rule: str, variant: str, position: int) -> str:
    pairs = [[row_estimates(sheet, rule, name, v)[position] for v in (variant, None)] for name in sheet.rows]
    gains = [gain for with_dsi, base in pairs if (gain := with_dsi.gain_over(base)) is not None]
    if not gains:
        return MISSING
    mean, std, _ = Spread.of(gains)
    return f"{mean:+.1f}" + ("" if std is None else f" ± {std:.1f}") + INCOMPLETE * any(e.incomplete for e, _ in pairs)


def pooled_table(sheet: Sheet, rules: Sequence[str], spread: SpreadName) -> Table:
    """The variation paper's Table 1: each rule picks among the checkpoints of all algorithms."""
    rows = [(rule, POOLED, None) for rule in rules]
    caption = _describe(sheet, rows, spread)
    caption += f" Each rule picks among all checkpoints of {', '.join(sheet.rows)}. "
    caption += " ".join(f"{rule}: {describe_rule(sheet, rule)}." for rule in rules)
    shown = [*map(sheet.label, sheet.columns), *["Avg"] * (len(sheet.columns) > 1)]
    header = ["Rule", *shown, "Gain"]
    table = Table(f"{sheet.title}: the rules compared, algorithms pooled", caption, header)
    if len({settings.model_dump_json() for settings in sheet.rule_settings.values()}) > 1:
        table.caption += f" The pool has the rule settings of {sheet.rows[0]}."
    base = row_estimates(sheet, "validation", POOLED)[-1]
    for rule in rules:
        estimates = row_estimates(sheet, rule, POOLED)
        gain = estimates[-1].gain_over(base)
        shown_gain = "" if rule == "validation" else MISSING if gain is None else f"{gain:+.1f}"
        table.add(rule, *(estimate.entry(spread) for estimate in estimates[: len(shown)]), shown_gain)
    table.notes = _notes(sheet, rows)
    return table


def averages_table(sheets: Sequence[Sheet], rule: str, spread: SpreadName) -> Table:
    """DomainBed's table over datasets."""
    caption = f"Mean accuracy over each dataset's test domains, in percent; ± is {_SPREADS[spread]}, over trials."
    caption += f" Selected by {describe_rule(sheets[0], rule)}."
    comparable = _comparable(sheets)
    table = Table(
        f"Averages: {rule} selection", caption, ["Algorithm", *(s.title for s in sheets), *["Avg"] * comparable]
    )
    if not comparable:
        table.notes.append("There is no overall average, because these columns' protocols differ.")
    for row in dict.fromkeys(name for sheet in sheets for name in sheet.rows):
        for variant in [None, *dict.fromkeys(name for sheet in sheets for name in sheet.variants(rule))]:
            estimates = [row_estimates(sheet, rule, row, variant)[-1] for sheet in sheets]
            estimates = [
                e._replace(incomplete=e.incomplete or bool(s.protocol.differences or s.protocol.max_test_images))
                for e, s in zip(estimates, sheets, strict=True)
            ]
            overall = Estimate.average(estimates)._replace(by_trial={})
            is_dsi = any(sheet.is_dsi(variant) for sheet in sheets)
            label = f"{row}* ({variant})" if is_dsi else f"{row} + {variant}" if variant else row
            table.add(label, *(estimate.entry(spread) for estimate in [*estimates, *[overall] * comparable]))
    if any(INCOMPLETE in entry.text or entry.text == MISSING for line in table.rows for entry in line[1:]):
        table.notes.append(f"{MISSING} and {INCOMPLETE}: runs or data are missing, as that dataset's table says.")
    return table


def _comparable(sheets: Sequence[Sheet]) -> bool:
    """Each dataset once, all trained alike. Small images have networks of their own, as in DomainBed's average."""
    protocols = [sheet.protocol for sheet in sheets]
    shared = {"harness", "steps", "holdout_fraction", "max_test_images", "max_validation_images"}
    procedures = {(str(s.protocol.model_dump(include=shared)), s.by_target) for s in sheets}
    large = [protocol for protocol in protocols if protocol.network["backbone"] not in SMALL_CNNS]
    networks = {(str(protocol.network), protocol.image_size) for protocol in large}
    return len(procedures) == 1 and len(networks) <= 1 and len({p.dataset for p in protocols}) == len(protocols)


def _describe(sheet: Sheet, rows: Sequence[Line], spread: SpreadName) -> str:
    protocol = sheet.protocol
    scored = f"the test domain's {1 - protocol.holdout_fraction:.0%} split"
    if protocol.max_test_images:
        scored = f"at most {protocol.max_test_images:,} images of {scored}"
    counts = {len(sheet.cell(*line, column).outcomes) for line in rows for column in sheet.columns} - {0}
    n = max(counts, default=len(sheet.trials))
    trials = f"mean of {'up to ' * (len(counts) > 1)}{n} trials; ± is {_SPREADS[spread]}" if n > 1 else "one trial"
    followed = [run.protocol for group in sheet.groups for run in group.runs] or [protocol]
    backbone, *other_backbones = {own.network["backbone"] for own in followed}
    steps, *other_steps = {counted(own.steps, "step") if own.steps else "the default steps" for own in followed}
    backbone = "each row's backbone" if other_backbones else backbone
    steps = "each row's steps" if other_steps else steps
    return f"Accuracy in percent on {scored}, {trials}. Trained by {protocol.harness} with {backbone} for {steps}."


def describe_rule(sheet: Sheet, rule: str) -> str:
    if not RULES[rule].settings:
        return RULES[rule].description.replace("{metric}", "accuracy")
    rows = defaultdict(list)
    for row in sheet.rows:
        settings = sheet.rule_settings[row]
        r0 = "estimated" if settings.r0 is None else f"= {settings.r0:g}"
        rows[f"δ = {settings.delta:g}, r0 {r0}"].append(row)
    listed = (text + f" for {', '.join(own)}" * (len(rows) > 1) for text, own in rows.items())
    return f"{RULES[rule].description.replace('{metric}', 'accuracy')} ({'; '.join(listed)})"


def _notes(sheet: Sheet, rows: Sequence[Line]) -> list[str]:
    gaps = []
    for rule, row, variant in rows:
        for column in sheet.columns:
            inherited = sheet.cell(rule, row, None, column).gaps if variant else []
            if own := [gap for gap in sheet.cell(rule, row, variant, column).gaps if gap not in inherited]:
                name = rule if row == POOLED else row_label(sheet, rule, row, variant)
                gaps.append(f"{INCOMPLETE} {name} on {sheet.label(column)}: {'; '.join(own)}.")
    if len(gaps) > _MAX_NOTES:
        gaps[_MAX_NOTES:] = [
            f"{INCOMPLETE} {len(gaps) - _MAX_NOTES} more cells have gaps; --format csv lists every one."
        ]
    notes = []
    if sheet.protocol.differences:
        notes.append(f"Not the published dataset: {'; '.join(sheet.protocol.differences)}.")
    if sheet.absent_targets:
        marks_average = len(sheet.columns) > 1
        notes.append(f"{INCOMPLETE} " * marks_average + f"No run holds out {', '.join(sheet.absent_targets)}.")
    return notes + unequal_hparams(sheet) + gaps
