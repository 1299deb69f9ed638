"""The DSI paper's appendix and single-source figures, beside ours."""

import json
from types import SimpleNamespace

from oodbench.core import layout
from oodbench.reports import Report
from oodbench.reports.tables.published import _in_columns
from tests.reports.fake_runs import write_dsi, write_run

PACS = {"dataset": "PACS", "domains": list("ACPS"), "network": {"backbone": "resnet50.tv_in1k", "freeze_bn": True}}


def test_a_single_source_row_is_read_by_training_and_test_domain():
    def figures(*splits):
        columns = [SimpleNamespace(train_envs=train_envs, target=target) for train_envs, target in splits]
        sheet = SimpleNamespace(protocol=SimpleNamespace(domains="ACPS"), columns=columns)
        return _in_columns(sheet, ["AC", "AP", "AS", "CA", "CP", "CS", "PA", "PC", "PS", "SA", "SC", "SP"])

    assert figures(((0,), 3), ((2,), 1), ((3,), 0)) == ["AS", "PC", "SA"]
    assert figures(((0, 1, 2), 3)) is None


def test_table_8_stands_beside_dsi_on_domainbed_s_network(tmp_path):
    def published():
        (table,) = (own for own in Report(tmp_path, ["validation"]).detail_tables() if "published" in own.title)
        return [[entry.text for entry in row] for row in table.rows if row[2].text.startswith("DSI")]

    run = write_run(tmp_path, [0.9], [0.8], target=1, steps=5001, **PACS)
    record = json.loads((run / layout.RESULTS).read_text())
    (run / layout.RESULTS).write_text("".join(json.dumps(record | {"step": step}) + "\n" for step in (0, 5000)))
    assert published() == []
    write_dsi(run, 0.85)
    assert published() == [
        ["ERM", "validation", "DSI Table 8", "80.0 / 80.44"],
        ["ERM* (sd)", "validation", "DSI Table 8", "85.0 / 81.38"],
    ]
