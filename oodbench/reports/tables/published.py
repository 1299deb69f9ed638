"""Published accuracies, shown beside ours where the data, network and schedule are the same."""

import csv
from collections.abc import Sequence
from importlib.resources import files
from itertools import permutations

from oodbench.reports.sheets import POOLED, Sheet
from oodbench.reports.tables.estimates import Estimate
from oodbench.reports.tables.table import Table
from oodbench.results.protocol import Protocol

SOURCES = {
    "DomainBed": "Gulrajani and Lopez-Paz, ICLR 2021, from 20 hyperparameter draws and 3 trials",
    "DSI": "Yu et al., CVPR 2023, from 10 draws and 3 trials; the paper does not give its number of steps",
    "DSI Table 2": "Yu et al., CVPR 2023, with one training domain",
    "DSI Table 7 (likelihood)": "Yu et al., CVPR 2023, with their maximal likelihood, which ours is a reading of",
    "DSI Table 7 (kl_uniform)": "Yu et al., CVPR 2023, with their KL divergence",
    "DSI Table 8": "Yu et al., CVPR 2023, with DomainBed's implementation",
    "variation": "Ye et al., NeurIPS 2021, from 200 models per test domain",
}
_CONFIDENCES = {"DSI Table 7 (likelihood)": "likelihood", "DSI Table 7 (kl_uniform)": "kl_uniform"}
"""The paper's other tables use max_prob."""


def _matching_sources(protocol: Protocol) -> list[str]:
    network = protocol.network
    whole = not protocol.differences and not protocol.max_test_images and protocol.holdout_fraction == 0.2
    if not whole or network.get("nonlinear_classifier") or network.get("class_balanced") or "task" in network:
        return []
    backbone, frozen = network["backbone"], network.get("frozen_stages", 0)
    if protocol.dataset.startswith("CdSprites"):
        return ["DSI"] if backbone == "cnn7" and protocol.image_size == 64 else []
    standard = protocol.steps in (None, 5001) and not frozen
    if protocol.dataset.endswith("MNIST"):
        # DomainBed records the augmentation switch, but never augments digits.
        augmented = protocol.harness != "DomainBed" and network.get("data_augmentation")
        usual_digits = protocol.image_size in (None, 28) and not augmented
        return ["DomainBed"] if standard and usual_digits and backbone == "mnist_cnn" else []
    usual_photos = protocol.image_size in (None, 224) and network.get("data_augmentation", True)
    if not (usual_photos and network.get("pretrained", True)):
        return []
    if backbone.startswith("efficientnet_b0") and frozen == 6:
        return ["DSI", "DSI Table 2"]
    is_domainbed_s = standard and backbone == "resnet50.tv_in1k" and network["freeze_bn"]
    return ["DomainBed", "variation", *_CONFIDENCES, "DSI Table 8"] if is_domainbed_s else []


def published_table(sheet: Sheet, rules: Sequence[str]) -> Table | None:
    sources = _matching_sources(sheet.protocol)
    table = Table(
        f"{sheet.title}: ours beside the published figure",
        "",
        ["Algorithm", "Rule", "Source", *map(sheet.label, sheet.columns)],
        label_columns=3,
    )
    for row in csv.DictReader(files().joinpath("published.csv").read_text(encoding="utf-8").splitlines()):
        source, algorithm, rule = row["source"], row["algorithm"].removesuffix("*"), row["selection"]
        if not (source in sources and row["dataset"] == sheet.protocol.dataset and rule in rules):
            continue
        theirs = _in_columns(sheet, row["accuracies"].split())
        if not (theirs and _is_plain(sheet, algorithm)):
            continue
        confidence = _CONFIDENCES.get(source, "max_prob")
        with_dsi = _variants_using(sheet, rule, algorithm, confidence) if source.startswith("DSI") else []
        if source in (*_CONFIDENCES, "DSI Table 8") and not with_dsi:
            continue  # DomainBed's own figure is the one for its network alone.
        variants: Sequence[str | None] = with_dsi if row["algorithm"].endswith("*") else [None]
        for variant in variants:
            ours = [
                Estimate.of(sheet.cell(rule, algorithm, variant, column)).entry("stderr").text
                for column in sheet.columns
            ]
            label = f"{row['algorithm']} ({variant})" if variant else algorithm
            table.add(label, rule, source, *(f"{own} / {other}" for own, other in zip(ours, theirs, strict=True)))
    cited = [f"{name}: {SOURCES[name]}." for name in SOURCES if any(row[2].text == name for row in table.rows)]
    table.caption = " ".join(
        ["Ours / published. The size of the search may differ; the oracle rule reads the test domain.", *cited]
    )
    return table if table.rows else None


def _in_columns(sheet: Sheet, figures: list[str]) -> list[str] | None:
    """A published row's figure for each column, or None if it was trained on other domains."""
    envs = range(len(sheet.protocol.domains))
    if len(figures) == 1:  # One fixed test domain, and perhaps a validation domain.
        return figures * len(sheet.columns) if len(sheet.columns[0].train_envs) >= len(envs) - 2 else None
    if len(figures) == len(envs):
        splits = [(tuple(env for env in envs if env != target), target) for target in envs]
    else:
        splits = [((source,), target) for source, target in permutations(envs, 2)]
    by_split: dict[tuple[tuple[int, ...], int | None], str] = dict(zip(splits, figures, strict=False))
    found = [by_split.get((tuple(column.train_envs), column.target), "") for column in sheet.columns]
    return found if all(found) else None


def _variants_using(sheet: Sheet, rule: str, algorithm: str, confidence: str) -> list[str]:
    def uses_it(variant: str) -> bool:
        cells = (sheet.cell(rule, algorithm, variant, column) for column in sheet.columns)
        chosen = [outcome.tried.setting for cell in cells for outcome in cell.outcomes.values() if outcome.tried]
        return any(setting.get("confidence", "max_prob") == confidence for setting in chosen)

    return [variant for variant in sheet.variants(rule) if sheet.is_dsi(variant) and uses_it(variant)]


def _is_plain(sheet: Sheet, algorithm: str) -> bool:
    """A row under `[rows]` may carry an algorithm's name and another network."""
    rows = sheet.rows if algorithm == POOLED else [algorithm]
    is_itself = algorithm == POOLED or (algorithm in sheet.rows and sheet.recipes[algorithm].algorithm == algorithm)
    return is_itself and all(
        run.protocol.table_key == sheet.protocol.table_key for row in rows for run in sheet.runs(row)
    )
