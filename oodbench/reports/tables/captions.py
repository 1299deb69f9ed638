"""The names of a table's lines, and the sentences that say what its numbers are and which data chose them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from oodbench.core.wording import counted
from oodbench.reports.cells import Cell
from oodbench.reports.comparisons import Difference
from oodbench.reports.sheets import Sheet
from oodbench.reports.tables.estimates import SpreadName
from oodbench.reports.view import Line, View
from oodbench.results.metrics import METRICS
from oodbench.results.posthoc import Applied
from oodbench.results.rules import RULES

SPREADS = {"stderr": "the standard error, std/√n", "std": "the standard deviation"}
UNLABELLED = "‡"
_INTERVALS = {
    "trials": "is Student's t over the trials that both lines have",
    "images": "is over the test images, and leaves out training noise",
}


def line_label(view: View, line: Line) -> str:
    (row, variant), sheet = line, view.sheet
    mark = UNLABELLED * (adapts(sheet, row) or streams(sheet, variant))
    if variant is None:
        return row + mark
    return (f"{row}*{variant_suffix(view, variant)}" if sheet.is_dsi(variant) else f"{row} + {variant}") + mark


def adapts(sheet: Sheet, row: str) -> bool:
    """Whether its training saw unlabelled test images. An algorithm that is not loaded is taken to have."""
    if row not in sheet.recipes or sheet.protocol.task != "domain_adaptation":
        return False
    from oodbench.algorithms import ALGORITHMS  # Other tables need not wait for them all to load.

    algorithm = sheet.recipes[row].algorithm.removesuffix("+SWAD")
    return algorithm not in ALGORITHMS or ALGORITHMS[algorithm].uses_unlabeled


def streams(sheet: Sheet, variant: str | None) -> bool:
    return variant is not None and any(applied.sees == "stream" for applied in _results(sheet, variant))


def _results(sheet: Sheet, variant: str) -> Iterable[Applied]:
    return (applied for group in sheet.groups for applied in group.posthoc.get(variant, ()))


def variant_suffix(view: View, variant: str) -> str:
    """The exact denoiser is not the paper's model, so it is always named."""
    sheet = view.sheet
    exact = "exact" in _denoisers(sheet, variant)
    name = f"{variant}, exact" if exact and "exact" not in variant else variant
    return f" ({name})" if exact or len(sheet.variants(view.rule)) > 1 or not sheet.is_dsi(variant) else ""


def _denoisers(sheet: Sheet, variant: str) -> list[str]:
    return sorted({applied.record["denoiser"] for applied in _results(sheet, variant) if applied.method == "dsi"})


def describe_variants(view: View) -> str:
    def described(variant: str) -> str:
        kinds = " and ".join(_denoisers(view.sheet, variant))
        if not kinds:
            return f"{variant}: no result yet"
        return f"the {kinds} denoiser" if kinds == variant else f"{variant}: the {kinds} denoiser"

    variants = view.sheet.variants(view.rule)
    starred = [described(name) for name in variants if view.sheet.is_dsi(name)]
    signs = [f"* is with DSI ({'; '.join(starred)})"] * bool(starred)
    signs += ["+ is with a post-hoc method"] * (len(starred) < len(variants))
    return f"{' and '.join(signs)}; the notes give the settings, and which data chose them."


def describe_metric(name: str) -> str:
    """Such as "accuracy in percent"."""
    metric = METRICS[name]
    return metric.description + " in percent" * metric.percent + " (lower is better)" * metric.lower_is_better


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def scored_images(sheet: Sheet) -> str:
    protocol = sheet.protocol
    if not sheet.has_targets:
        return "the training domains' held-out splits"
    scored = f"the test domain's {1 - protocol.holdout_fraction:.0%} split"
    if protocol.stated_split:
        scored = "the test domain's test images under the dataset's own split"
    if sheet.corruption:
        scored += f", corrupted by {sheet.corruption}"
    if protocol.uda_holdout_fraction:
        scored += f", less the {100 * protocol.uda_holdout_fraction:g}% set aside unlabelled"
    return f"at most {protocol.max_test_images:,} images of {scored}" if protocol.max_test_images else scored


def describe_figures(view: View, cells: Sequence[Cell], spread: SpreadName) -> str:
    sheet = view.sheet
    counts = {len(cell.outcomes) for cell in cells} - {0}
    n = max(counts, default=len(sheet.trials))
    trials = f"mean of {'up to ' * (len(counts) > 1)}{n} trials; ± is {SPREADS[spread]}" if n > 1 else "one trial"
    followed = [run.protocol for group in sheet.groups for run in group.runs] or [sheet.protocol]
    backbone, *other_backbones = {own.network["backbone"] for own in followed}
    steps, *other_steps = {counted(own.steps, "step") if own.steps else "the default steps" for own in followed}
    backbone = "each row's backbone" if other_backbones else backbone
    steps = "each row's steps" if other_steps else steps
    sources = {column.train_envs for column in sheet.columns}
    domains = ", ".join(sheet.protocol.domains[env] for env in min(sources))
    on = f" on {domains}," * (len(sources) == 1 and sheet.by_target and not sheet.is_leave_one_out)
    return (
        f"{sentence_case(describe_metric(view.metric))} on {scored_images(sheet)}, {trials}."
        f" Trained by {sheet.protocol.harness}{on} with {backbone} for {steps}."
    )


def describe_rule(sheet: Sheet, rule: str) -> str:
    """Completes "Selected by". Rows that were launched with other settings are told apart."""
    pickers = {group.checkpoint_rule(rule) for group in sheet.groups}
    if len(pickers) == 1 and rule not in pickers:
        return f"{describe_rule(sheet, pickers.pop())}, and DSI's settings by {_describe_rule(sheet, rule)}"
    pruned = {row: pruning["rules"] for row in sheet.rows if (pruning := sheet.recipes[row].pruning)}
    which = f" in {', '.join(pruned)}" * (len(pruned) < len(sheet.rows))
    by = " by the launch's other rules" * any(rule not in rules for rules in pruned.values())
    among = f", among the draws that survived successive halving{by}{which}"
    return _describe_rule(sheet, rule) + among * bool(pruned)


def _describe_rule(sheet: Sheet, rule: str) -> str:
    template, metrics = RULES[rule].description, sheet.metrics
    has_slot, named = "{metric}" in template, METRICS[metrics[0]].description
    descriptions = {}
    for row in sheet.rows:
        own = sheet.rule_settings[row]
        says_metric = len(metrics) > 1 or (not has_slot and own.metric != "accuracy")
        parts = [METRICS[own.metric].description] * says_metric
        if RULES[rule].settings:
            parts += [f"δ = {own.delta:g}", "r0 estimated" if own.r0 is None else f"r0 = {own.r0:g}"]
        descriptions[row] = ", ".join(parts)
    details = for_rows(descriptions)
    return template.replace("{metric}", named if len(metrics) == 1 else "score") + f" ({details})" * bool(details)


def for_rows(texts: Mapping[str, str]) -> str:
    """What all rows share, or else each text with the rows that have it."""
    rows = defaultdict(list)
    for row, text in texts.items():
        rows[text].append(row)
    return "; ".join(text + f" for {', '.join(own)}" * (len(rows) > 1) for text, own in rows.items())


def describe_intervals(differences: Iterable[Difference | None], unless_in: str = "") -> list[str]:
    found = [difference for difference in differences if difference]
    units = {difference.unit for difference in found if difference.limits}
    sentences = [f"The paired 95% interval {_INTERVALS['trials']}."] * ("trials" in units)
    sentences += [f"With one trial the paired 95% interval {_INTERVALS['images']}."] * ("images" in units)
    if not all(difference.limits for difference in found):
        sentences.append("One trial has no interval without stored predictions that give the metric.")
    return [sentence for sentence in sentences if sentence not in unless_in]
