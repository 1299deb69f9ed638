"""Tables in metrics other than accuracy, against a baseline, and their notes."""

import csv
import json
import re

import numpy as np
import pytest
from scipy import stats

from oodbench import collect_results, list_top_hparams
from oodbench.core.errors import UserError
from oodbench.datasets.base import training_key
from oodbench.reports import Report
from oodbench.results.predictions import read_predictions
from oodbench.results.records import read_run
from oodbench.results.scores import selectable_steps
from tests.helpers import ROOT, run_command
from tests.reports.fake_runs import answers, write_dsi, write_predicted_run, write_run
from tests.reports.tables.test_tables import rows

SIZES = (100, 10)
MAJORITY, FAIR, TIMID = answers((100, 0), SIZES, 9), answers((80, 9), SIZES, 9), answers((75, 8), SIZES, 1)


def report(root, **options):
    return Report(root, ["validation"], **options)


@pytest.mark.parametrize("rule", ["validation", "variation", "oracle"])
@pytest.mark.parametrize(("metric", "draw"), [("accuracy", 0), ("balanced_accuracy", 1), ("nll", 2)])
def test_the_metric_drives_each_rule(rule, metric, draw, tmp_path):
    for number, own in enumerate([MAJORITY, FAIR, TIMID]):
        write_predicted_run(tmp_path, [own], [own], draw=number, metric=metric, features=[[(0.5, 1)]])
    (cell,) = Report(tmp_path, [rule]).cells(with_winners=True)
    assert (cell["metric"], cell["trials"][0]["run_id"]) == (metric, f"run00{draw}")
    assert cell["mean"] == pytest.approx([100 / 1.1, 85, np.log1p(1 / np.e) + 27 / 110][draw])


@pytest.mark.parametrize(("metric", "kept"), [("accuracy", {0, 3}), ("balanced_accuracy", {1, 3}), ("nll", {2, 3})])
def test_the_kept_steps_follow_the_metric_and_skip_an_empty_split(metric, kept, tmp_path):
    steps = [MAJORITY, FAIR, TIMID, answers((0, 0), SIZES)]
    folder = write_predicted_run(tmp_path, steps, steps)
    assert selectable_steps(read_run(folder).checkpoints, [1, 2, 7], [], metric, read_predictions(folder)) == kept


def test_imbalance_brings_balanced_accuracy_and_a_word_on_the_majority_class(tmp_path):
    write_predicted_run(tmp_path, [MAJORITY, FAIR], [MAJORITY, FAIR])
    write_predicted_run(tmp_path, [FAIR], [answers((97, 8), SIZES)], algorithm="IRM", steps=1)
    write_predicted_run(tmp_path, [FAIR], [answers((9, 8), (10, 10))], dataset="even")
    plain, balanced = (t for t in report(tmp_path).tables() if t.title.startswith("toy (steps 2)"))
    assert (rows(plain), rows(balanced)) == ({"ERM": ["90.9"]}, {"ERM": ["50.0"]})
    assert "No better in accuracy than always predicting the majority class: ERM." in plain.notes
    even, better, majority = (
        cell["notes"] for cell in sorted(report(tmp_path).cells(), key=lambda c: (c["dataset"], c["steps"]))
    )
    assert (even, better) == ("", "the classes are imbalanced, and balanced accuracy is 88.5")
    assert "majority class" in majority
    other = report(tmp_path, metric="worst_class").tables()
    assert [rows(table) for table in other if table.title.startswith("toy (steps 2)")] == [{"ERM": ["0.0"]}]


def test_runs_without_predictions_never_pass_accuracy_off_as_another_metric(tmp_path):
    write_predicted_run(tmp_path, [FAIR], [MAJORITY], store=False)
    (cell,) = report(tmp_path, metric="macro_f1").cells()
    assert (cell["metric"], round(cell["mean"], 1)) == ("accuracy", 90.9)
    assert "this is accuracy, not macro-F1" in cell["notes"]
    with pytest.raises(UserError, match="no predictions to write"):
        report(tmp_path).save_predictions(tmp_path / "p.csv")
    assert not (tmp_path / "p.csv").exists()

    write_predicted_run(tmp_path, [FAIR], [FAIR], trial=1)
    (table,) = report(tmp_path, metric="balanced_accuracy").tables()
    assert rows(table) == {"ERM": ["85.0†"]}
    assert "no balanced accuracy: no predictions were stored (trial 0)" in table.notes[-1]


def test_a_rule_does_not_pick_among_only_the_runs_that_have_predictions(tmp_path):
    for draw in range(2):
        write_predicted_run(tmp_path, [FAIR], [FAIR], draw=draw, store=bool(draw), metric="ece")
    (cell,) = report(tmp_path).cells()
    assert (cell["n"], cell["notes"]) == (0, "a run cannot be scored by ece: no predictions were stored (trial 0)")


def test_rows_selected_by_different_metrics_are_shown_in_each(tmp_path):
    for algorithm, metric in [("ERM", "accuracy"), ("IRM", "balanced_accuracy")]:
        write_predicted_run(tmp_path, [MAJORITY, FAIR], [MAJORITY, FAIR], algorithm=algorithm, metric=metric)
    first, second = report(tmp_path).tables()
    assert (rows(first), rows(second)) == ({"ERM": ["90.9"], "IRM": ["80.9"]}, {"ERM": ["50.0"], "IRM": ["85.0"]})
    assert "(accuracy for ERM; balanced accuracy for IRM)" in first.caption


def test_differences_over_trials_and_bold(tmp_path):
    figures = {"ERM": [50, 60, 70], "IRM": [55, 66, 74], "SD": [57, 61, 76]}
    for algorithm, own in figures.items():
        for target, trial in np.ndindex(2, 3):
            write_run(tmp_path, [0.9], [(own[trial] + target) / 100], algorithm=algorithm, trial=trial, target=target)
    compared = report(tmp_path, baseline="ERM")
    low, high = stats.ttest_rel(figures["IRM"], figures["ERM"]).confidence_interval()
    cells = list(csv.DictReader(compared.render("csv").splitlines()))
    assert [float(cells[2][key]) for key in ("diff", "diff_low", "diff_high")] == pytest.approx([5, low, high])
    assert cells[0]["diff"] == ""
    main, by_domain = compared.tables()
    assert rows(main)["IRM"][-1] == rows(by_domain)["IRM"][-1] == f"+5.0† [{low:+.1f}, {high:+.1f}]"
    bold = re.findall(r"^\| (\w+) \| \*\*", compared.render("markdown"), re.MULTILINE)
    assert bold == ["IRM", "SD"]
    with pytest.raises(UserError, match="did you mean 'ERM'"):
        report(tmp_path, baseline="erm")


def test_one_trial_s_interval_is_over_images_and_lower_is_better(tmp_path):
    for algorithm, right in [("ERM", 400), ("IRM", 430), ("SD", 429)]:
        own = answers((right, 450), (500, 500))
        write_predicted_run(tmp_path, [own], [own], algorithm=algorithm, row={"baseline": "ERM"})
    cell = report(tmp_path).cells()[1]
    half_width = 196 * np.std([1] * 30 + [0] * 970) / 1000**0.5
    assert [cell["diff"], cell["diff_high"] - cell["diff"]] == pytest.approx([3, half_width], rel=0.02)
    assert "leaves out training noise" in cell["notes"]
    (table,) = report(tmp_path, metric="nll").tables(with_bold=True)
    assert [row[1].bold for row in table.rows] == [False, True, True]
    assert re.fullmatch(r"-0.060 \[-0.0\d\d, -0.0\d\d\]", rows(table)["IRM"][-1])
    assert "leaves out training noise" in table.caption


def test_cautions_reach_the_cells_that_they_concern_in_every_format(tmp_path):
    cautions = [{"text": "3 pictures are also in training", "target": 1}, {"text": "odd labels", "source": 1}]
    cautions += [{"text": "a copy", "training": training_key(envs)} for envs in ([1, 2], [0, 1])]
    network = {"backbone": "open_clip:timm/vit_base_patch32_clip_224.openai"}
    for target in range(3):
        write_run(tmp_path, [0.9], [0.5], target=target, cautions=cautions, network=network)
    notes = [cell["notes"] for cell in json.loads(report(tmp_path).render("json"))["cells"]]
    assert [note.split("; ")[0] for note in notes] == ["odd labels", "3 pictures are also in training", "odd labels"]
    assert report(tmp_path).tables()[0].notes[:2] == ["Caution on a, c: odd labels.", "Caution on a, c: a copy."]
    for name in ("text", "markdown", "latex", "booktabs", "csv"):
        assert all(text in report(tmp_path).render(name) for text in ("also in training", "web-scale data"))


@pytest.mark.parametrize(
    ("options", "notes"),
    [
        ({}, ["No run holds out b, c."]),
        ({"row": {"split": "fixed"}}, []),
        ({"validation_domain": "b", "row": {"split": "fixed"}}, []),
    ],
)
def test_only_leave_one_out_misses_a_test_domain(options, notes, tmp_path):
    own = answers((5, 5), (9, 9))
    write_predicted_run(tmp_path, [own], [own], **options)
    assert report(tmp_path).tables()[0].notes == notes


def test_a_domain_that_another_table_tests_on_is_not_said_to_have_no_run(tmp_path):
    write_run(tmp_path, [0.9], [0.5], max_test_images=9)
    write_run(tmp_path, [0.9], [0.5], target=1)
    expected = {"No run holds out c.", "Only another table tests on a.", "Only another table tests on b."}
    assert {note for table in report(tmp_path).tables()[:2] for note in table.notes} == expected


def test_captions_and_marks_under_a_stated_split_and_adaptation(tmp_path):
    for algorithm in ("ERM", "DANN"):
        protocol = {"stated_split": True, "task": "domain_adaptation", "uda_holdout_fraction": 0.25}
        write_run(tmp_path, [0.9], [0.5], algorithm=algorithm, **protocol)
    (table,) = report(tmp_path).tables()
    assert list(rows(table)) == ["ERM", "DANN‡"]
    assert "80%" not in table.caption
    assert "own split, less the 25% set aside unlabelled" in table.caption
    plain, adapted = (cell["notes"] for cell in report(tmp_path).cells())
    assert "ERM made no use of them" in plain
    assert "trained with 25%" in adapted


def test_dsi_s_notes(tmp_path):
    write_dsi(write_run(tmp_path, [0.9], [0.5]), 0.5, level_shares=[1.0, 0.0])
    main, methods = report(tmp_path).tables()
    for text in (" ".join(main.notes), report(tmp_path).cells()[1]["notes"]):
        assert "DSI transferred no image" in text
        assert "set by the sweep (start_times [0.2], threshold 1, members [sources]" in text
        assert "k = 1 transfers every image and the ensemble leaves the original out, which is not" in text
    assert rows(methods)["ERM*"][-1] == "does not help"


def test_top_hparams(tmp_path, capsys):
    for draw, (validation, test) in enumerate([([0.5, 0.7], [0.1, 0.2]), ([0.8, 0.6], [0.3, 0.9])]):
        write_run(tmp_path, validation, test, draw=draw)
    flags = ["--input_dir", str(tmp_path)]
    collect_results.main([*flags, "--top_hparams", "--format", "csv"])
    draws = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [(d["selection"], d["draw"], d["step"], float(d["score"]), float(d["test"])) for d in draws] == [
        ("validation", "1", "0", 80, 30),
        ("validation", "0", "1", 70, 20),
        ("oracle", "1", "1", 90, 90),
        ("oracle", "0", "1", 20, 20),
    ]
    assert re.search(r"run001 +0 +lr 0.1 +80.0 +30.0", Report(tmp_path).render_top_hparams())
    flags += ["--dataset", "toy", "--algorithm", "ERM", "--test_env"]
    list_top_hparams.main([*flags, "0"])
    best = "trial_seed: 0\n\t{'val_acc': 0.8, 'test_acc': 0.3, 'step': 0}\n\t\thparams:\n\t\t\tlr: 0.1\n"
    assert f"{best}\t\toutput_dirs:\n\t\t\t{tmp_path / 'run001'}\n" in capsys.readouterr().out
    with pytest.raises(UserError, match="unknown test_env 2"):
        list_top_hparams.main([*flags, "2"])


def test_the_documented_metric_and_rule_work_as_a_plug_in(tmp_path):
    write_predicted_run(tmp_path, [TIMID, FAIR], [TIMID, FAIR], metric="brier")
    flags = ["--input_dir", tmp_path, "--format", "json", "--selection", "last_step"]
    result = run_command("collect_results", *flags, "--plugin", ROOT / "docs/examples/my_selection.py")
    (cell,) = json.loads(result.stdout)["cells"]
    assert cell["mean"] == pytest.approx(2 * 21 / 110, abs=1e-3)
    with pytest.raises(UserError, match="unknown metric 'brier'"):
        Report(tmp_path)
