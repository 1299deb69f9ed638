"""What a reader must know before trusting a number. It stands under a table, and beside a cell in CSV and JSON."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from oodbench.networks import pretraining
from oodbench.reports.cells import Cell, Column, Outcome, listed
from oodbench.reports.sheets import Sheet
from oodbench.reports.tables.captions import UNLABELLED, adapts, for_rows, line_label, sentence_case, streams
from oodbench.reports.tables.estimates import INCOMPLETE
from oodbench.reports.tables.fairness import unequal_hparams
from oodbench.reports.view import Line, View
from oodbench.results.collection import Group
from oodbench.results.metrics import METRICS
from oodbench.results.variations import PLAIN, UNCORRECTED_NOTE, shared_estimate

_MAX_NOTES = 24
_MAX_SETTINGS = 3
_TUNING_DATA = {
    "validation": "the training domains' held-out splits",
    "validation_domain": "the labelled validation domain",
    "leave_one_out": "each training domain in turn, by the runs that did without it",
    "test_out": "the test domain's labelled held-out split",
}
_STREAMED = "adapted to unlabelled test images"


def cell_notes(view: View, line: Line, column: Column) -> list[str]:
    sheet, cell = view.sheet, view.cell(line, column)
    protocol, outcomes = sheet.protocol, list(cell.outcomes.values())
    notes = [*cell.gaps, *protocol.differences]
    if protocol.max_test_images and sheet.has_targets:
        notes.append(f"scored on at most {protocol.max_test_images:,} images")
    notes += _cautions(sheet, column) + _about_the_table(view)
    if (data := _pretraining(sheet, line.row)) != "none":
        notes.append(f"pretrained on {data}")
    notes += _adaptation(sheet, [line.row]) + [_STREAMED] * streams(sheet, line.variant)
    if others := {outcome.group.checkpoint_rule(view.rule) for outcome in outcomes} - {view.rule}:
        notes.append(f"the {min(others)} rule picked the checkpoints")
    if (chooser := sheet.rule_settings[line.row].metric) != view.metric:
        notes.append(f"selected by {METRICS[chooser].description}")
    notes += [UNCORRECTED_NOTE.rstrip(".")] * _ranks_uncorrected(view.rule, [own.group for own in outcomes])
    if sheet.corruption:
        notes.append(f"the test images are corrupted by {sheet.corruption}")
    notes += _settings(view.rule, outcomes) + _failings(view, line, column)
    if column in view.imbalanced_columns and view.metric != "balanced_accuracy":
        balanced = sheet.cell(view.rule, *line, column, "balanced_accuracy").values
        if balanced and balanced.keys() == cell.values.keys():
            notes.append(f"the classes are imbalanced, and balanced accuracy is {fmean(balanced.values()):.1f}")
    return notes


def table_notes(view: View, gaps: Sequence[str] | None = None) -> list[str]:
    """`gaps` stands in for the notes on the view's own lines, in the table that compares the rules."""
    sheet = view.sheet
    notes = [f"{sentence_case(note)}." for note in _about_the_table(view)]
    if sheet.protocol.differences:
        notes.append(f"Not the published dataset: {'; '.join(sheet.protocol.differences)}.")
    concerned = defaultdict(list)
    for column in sheet.columns:
        for caution in _cautions(sheet, column):
            concerned[caution].append(column)
    notes += _capped([f"Caution{_on(sheet, own)}: {text}." for text, own in concerned.items()], "cautions")
    notes += _absent_targets(sheet)
    data = {row: _pretraining(sheet, row) for row in sheet.rows}
    if set(data.values()) != {"none"}:
        notes.append(f"Pretraining: {for_rows(data)}.")
    notes += [f"{sentence_case(note)}." for note in _adaptation(sheet, sheet.rows)] + unequal_hparams(sheet)
    notes += [UNCORRECTED_NOTE] * _ranks_uncorrected(view.rule if gaps is None else "variation", sheet.groups)
    if gaps is not None:
        return notes + _capped(gaps, "cells have gaps")
    notes += _about_variants(view) + _capped(_by_line(view, _failings), "such notes")
    gaps = [note for line in view.lines for note in gap_notes(view, line, line_label(view, line))]
    return notes + _capped(gaps, "cells have gaps")


def gap_notes(view: View, line: Line, name: str) -> list[str]:
    notes = []
    for column in view.sheet.columns:
        inherited = view.cell(Line(line.row), column).gaps if line.variant else []
        if own := [gap for gap in view.cell(line, column).gaps if gap not in inherited]:
            notes.append(f"{INCOMPLETE} {name} on {view.sheet.label(column)}: {'; '.join(own)}.")
    return notes


def _capped(notes: Sequence[str], what: str) -> list[str]:
    more = len(notes) - _MAX_NOTES
    return [*notes[:_MAX_NOTES], *[f"{more} more {what}; --format csv lists every one."] * (more > 0)]


def _on(sheet: Sheet, columns: Sequence[Column]) -> str:
    return "" if len(columns) == len(sheet.columns) else f" on {', '.join(map(sheet.label, columns))}"


def _by_line(view: View, find: Callable[[View, Line, Column], list[str]]) -> list[str]:
    """Each text once, with the lines and columns that it is true of."""
    found: dict[str, dict[Line, list[Column]]] = defaultdict(lambda: defaultdict(list))
    for line in view.lines:
        for column in view.sheet.columns:
            for text in find(view, line, column):
                found[text][line].append(column)
    return [
        f"{sentence_case(text)}: "
        f"{'; '.join(line_label(view, line) + _on(view.sheet, own) for line, own in lines.items())}."
        for text, lines in found.items()
    ]


def _about_the_table(view: View) -> list[str]:
    notes = []
    if view.refused_metric:
        wanted = METRICS[view.refused_metric].description
        notes.append(f"this is accuracy, not {wanted}, which needs predictions that these runs did not store")
    if not view.sheet.has_targets:
        notes.append("these are validation figures from the training domains, which say nothing about a new domain")
    return notes


def _ranks_uncorrected(rule: str, groups: Sequence[Group]) -> bool:
    return rule == "variation" and shared_estimate(run for group in groups for run in group.runs) == PLAIN


def _cautions(sheet: Sheet, column: Column) -> list[str]:
    return list(dict.fromkeys(own.text.rstrip(".") for own in sheet.cautions if own.concerns(*column)))


def _absent_targets(sheet: Sheet) -> list[str]:
    mark = f"{INCOMPLETE} " * (len(sheet.columns) > 1)
    nowhere = [name for name in sheet.absent_targets if name not in sheet.tested_elsewhere]
    elsewhere = [name for name in sheet.absent_targets if name in sheet.tested_elsewhere]
    notes = [f"{mark}No run holds out {', '.join(nowhere)}."] * bool(nowhere)
    return notes + [f"{mark}Only another table tests on {', '.join(elsewhere)}."] * bool(elsewhere)


def _pretraining(sheet: Sheet, row: str) -> str:
    kinds = {pretraining(network["backbone"], network.get("pretrained", True)) for network in sheet.networks[row]}
    return " or ".join(sorted(kinds))


def _adaptation(sheet: Sheet, rows: Sequence[str]) -> list[str]:
    protocol = sheet.protocol
    if "task" in protocol.network:
        return [f"DomainBed's task was {protocol.network['task']}"]
    if protocol.task != "domain_adaptation":
        return []
    share = f"{100 * protocol.uda_holdout_fraction:g}% of the test domain's images, unlabelled and never scored"
    ignoring = [row for row in rows if not adapts(sheet, row)]
    notes = [f"domain adaptation ({UNLABELLED}): trained with {share}"] * (len(ignoring) < len(rows))
    return notes + [f"domain adaptation offered {share}; {', '.join(ignoring)} made no use of them"] * bool(ignoring)


def _about_variants(view: View) -> list[str]:
    variants, notes = view.sheet.variants(view.rule), []
    if streamed := [variant for variant in variants if streams(view.sheet, variant)]:
        notes.append(f"{UNLABELLED} {', '.join(streamed)}: {_STREAMED}.")
    for variant in variants:
        outcomes = [outcome for line in view.lines if line.variant == variant for outcome in view.outcomes(line)]
        if settings := _settings(view.rule, outcomes):
            name = f"DSI ({variant})" if view.sheet.is_dsi(variant) else variant
            notes.append(f"{name}: {'; '.join(settings)}.")
    return notes


def _settings(rule: str, outcomes: Sequence[Outcome]) -> list[str]:
    """Which post-hoc settings won, and on which data."""
    results = [(outcome.applied, outcome.tried.setting) for outcome in outcomes if outcome.applied and outcome.tried]
    if not any(setting for _, setting in results):
        return []
    settings, n_tried = [setting for _, setting in results], max(len(applied.tried) for applied, _ in results)
    shared = {key: value for key, value in settings[0].items() if all(own.get(key) == value for own in settings)}
    wins = Counter(written_settings({k: v for k, v in own.items() if k not in shared}) for own in settings)
    parts = [written_settings(shared)] * bool(shared)
    if len(wins) > 1:
        parts += [f"{text or 'nothing more'} in {n} of {len(settings)}" for text, n in wins.most_common(_MAX_SETTINGS)]
        parts += ["others in the rest"] * (len(wins) > _MAX_SETTINGS)
    how = (
        f"chosen among {n_tried} on {_TUNING_DATA[results[0][0].tuned_on(rule)]}" if n_tried > 1 else "set by the sweep"
    )
    return [f"settings {how} ({'; '.join(parts)})", *_departures([s for a, s in results if a.method == "dsi"])]


def written_settings(settings: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        return f"{value:g}" if isinstance(value, float) else "unset" if value is None else str(value)

    return ", ".join(f"{name} {text(value)}" for name, value in settings.items())


def _departures(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Where DSI's settings make it another method than the published one."""
    gates = [setting.get("gate", "confidence") for setting in settings]
    departs = {
        "k = 1 transfers every image": [
            g == "confidence" and s["threshold"] == 1 for g, s in zip(gates, settings, strict=True)
        ],
        "the ensemble leaves the original out": ["original" not in setting["members"] for setting in settings],
        "the gate is not the classifier's confidence": [gate != "confidence" for gate in gates],
    }
    found = [text + f" in {sum(own)} of {len(own)}" * (not all(own)) for text, own in departs.items() if any(own)]
    return [f"{' and '.join(found)}, which is not the DSI paper's Algorithm 1"] * bool(found)


def _failings(view: View, line: Line, column: Column) -> list[str]:
    cell, notes = view.cell(line, column), []
    if view.sheet.is_dsi(line.variant):
        untouched = [t for t, own in cell.outcomes.items() if own.tried and own.tried.test.level_shares[:1] == [1]]
        if untouched:
            some = f" in trial {listed(untouched)}" * (len(untouched) < len(cell.outcomes))
            notes.append(f"DSI transferred no image{some}, so that result is the model's own")
    return notes + (_against_the_majority(cell) if column in view.imbalanced_columns else [])


def _against_the_majority(cell: Cell) -> list[str]:
    """A model tuned for another metric may rightly give up accuracy, so balanced accuracy judges it."""
    name = "accuracy" if cell.metric == "accuracy" else "balanced_accuracy"
    metric, margins = METRICS[name], {}
    for trial, own in cell.stored_predictions().items():
        majority = np.full(len(own), np.bincount(own.labels, own.weights).argmax())
        margins[trial] = metric(own) - metric(replace(own, predicted=majority))
    failed = [trial for trial, margin in margins.items() if margin <= 1e-9]
    some = f" (trial {listed(failed)})" * (len(failed) < len(cell.outcomes))
    return [f"no better in {metric.description} than always predicting the majority class{some}"] * bool(failed)
