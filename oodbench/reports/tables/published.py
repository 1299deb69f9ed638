"""Published accuracies, shown beside ours where the data, network and schedule are the same."""

import csv
from collections.abc import Sequence
from importlib.resources import files

from oodbench.reports.sheets import POOLED, Sheet
from oodbench.reports.tables.estimates import Estimate
from oodbench.reports.tables.table import Table
from oodbench.results.protocol import Protocol

SOURCES = {
    "DomainBed": "Gulrajani and Lopez-Paz, ICLR 2021, from 20 hyperparameter draws and 3 trials",
    "DSI": "Yu et al., CVPR 2023, from 10 draws and 3 trials; the paper does not give its number of steps",
    "variation": "Ye et al., NeurIPS 2021, from 200 models per test domain",
}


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
        return ["DSI"]
    return ["DomainBed", "variation"] if standard and backbone == "resnet50.tv_in1k" and network["freeze_bn"] else []


def published_table(sheet: Sheet, rules: Sequence[str]) -> Table | None:
    sources = _matching_sources(sheet.protocol)
    table = Table(
        f"{sheet.title}: ours beside the published figure",
        "",
        ["Algorithm", "Rule", "Source", *map(sheet.label, sheet.columns)],
        label_columns=3,
    )
    n_domains, n_training = len(sheet.protocol.domains), len(sheet.columns[0].train_envs)
    for row in csv.DictReader(files(__package__).joinpath("published.csv").read_text(encoding="utf-8").splitlines()):
        algorithm, rule, figures = row["algorithm"].removesuffix("*"), row["selection"], row["accuracies"].split()
        applies = row["source"] in sources and row["dataset"] == sheet.protocol.dataset and rule in rules
        # A dataset with one fixed test domain has one figure; the others are leave-one-out.
        same_split = n_training == n_domains - 1 if len(figures) > 1 else n_training >= n_domains - 2
        if not (applies and same_split and _is_plain(sheet, algorithm)):
            continue
        variants: list[str | None] = (
            [*filter(sheet.is_dsi, sheet.variants(rule))] if row["algorithm"].endswith("*") else [None]
        )
        for variant in variants:
            ours = [
                Estimate.of(sheet.cell(rule, algorithm, variant, column)).entry("stderr").text
                for column in sheet.columns
            ]
            theirs = [figures[column.target if len(figures) > 1 else 0] for column in sheet.columns]
            label = f"{row['algorithm']} ({variant})" if variant else algorithm
            table.add(
                label, rule, row["source"], *(f"{own} / {other}" for own, other in zip(ours, theirs, strict=True))
            )
    cited = [f"{name}: {SOURCES[name]}." for name in SOURCES if any(row[2].text == name for row in table.rows)]
    table.caption = " ".join(
        ["Ours / published. The size of the search may differ; the oracle rule reads the test domain.", *cited]
    )
    return table if table.rows else None


def _is_plain(sheet: Sheet, algorithm: str) -> bool:
    """A row under `[rows]` may carry an algorithm's name and another network."""
    rows = sheet.rows if algorithm == POOLED else [algorithm]
    is_itself = algorithm == POOLED or (algorithm in sheet.rows and sheet.recipes[algorithm].algorithm == algorithm)
    return is_itself and all(
        run.protocol.table_key == sheet.protocol.table_key for row in rows for run in sheet.runs(row)
    )
