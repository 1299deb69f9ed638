import json
import re
import shutil

import numpy as np
import pytest
from scipy import stats

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.reports import Report
from oodbench.reports.figures.selection_plots import envelope
from tests.helpers import SHARED_DATA, needs_shared_data, run_command
from tests.reports.fake_runs import write_dsi, write_run


def rows(table):
    return {row[0].text: [str(entry) for entry in row[1:]] for row in table.rows}


def only_table(root, rule="validation", **options):
    (table,) = (own for own in Report(root, [rule], **options).tables() if "post-hoc" not in own.title)
    return table


def detail(root, title, rules=("validation",)):
    return next(table for table in Report(root, rules).detail_tables() if title in table.title)


@needs_shared_data
def test_domainbed_s_own_sweep_gives_its_figures_for_all_three_rules():
    printed = run_command("collect_results", "--input_dir", SHARED_DATA / "domainbed_sweep").stdout
    ours = [re.findall(r"\d+\.\d", line) for line in printed.splitlines() if line.startswith("ERM")]
    expected = (SHARED_DATA / "domainbed_sweep_expected.txt").read_text()
    theirs = [re.findall(r"\d+\.\d", line) for line in expected.splitlines() if line.startswith("ERM")]
    assert len(ours) == 3
    for row, by_domain, average in zip(ours, theirs[::2], theirs[1::2], strict=True):
        assert (row[:9], row[8:10], row[8]) == (by_domain, average[:2], average[2])


@needs_shared_data
def test_domainbed_s_runs_are_never_averaged_with_ours_and_their_gaps_are_named(tmp_path):
    root = shutil.copytree(SHARED_DATA / "domainbed_sweep", tmp_path / "mixed", copy_function=shutil.copyfile)
    for folder in [root, *root.iterdir()]:
        folder.chmod(0o755)
    alone = Report(root, ["validation"]).cells()
    write_run(root, [0.9], [0.1], dataset="VLCS", domains=["Caltech101", "LabelMe", "SUN09", "VOC2007"])
    mixed = Report(root, ["validation"])
    assert [cell for cell in mixed.cells() if cell["harness"] == "DomainBed"] == alone
    assert {sheet.title for sheet in mixed.sheets} == {"VLCS (harness DomainBed)", "VLCS (harness oodbench)"}
    assert "Avg" not in mixed.tables()[-1].header

    victim = next(run for run in mixed.collection.runs if run.slot.test_envs == (1,)).folder / layout.RESULTS
    victim.write_bytes(victim.read_bytes()[:-100])
    assert re.search(r"† ERM on LabelMe: unfinished or failed: draw \d \(trial \d\)", Report(root).render())


def test_the_variation_rule(tmp_path):
    accuracies, variations = [0.90, 0.88, 0.85, 0.50, 0.95], [0.5, 0.2, 0.3, 0.15, 0.01]
    features = [[(v, 0.4), (0.9 * (step == 1), 0.1)] for step, v in enumerate(variations)]
    features[4] = [(0.01, 0.29), (0.01, 0.1)]
    write_run(tmp_path, accuracies, [0.0, 0.01, 0.02, 0.03, 0.04], features=features)

    def picked(**options):
        return round(Report(tmp_path, ["variation"], **options).cells()[0]["mean"])

    # The last has no informative feature, and the fourth is too far from the best to set r0.
    r0 = np.std(accuracies[:3]) / np.std(variations[:3])
    assert picked() == picked(r0=float(r0)) == np.argmax(np.array(accuracies[:4]) - r0 * np.array(variations[:4])) == 1
    assert (picked(r0=0.0), picked(r0=10.0), picked(delta=0.0)) == (0, 3, 4)
    assert "no model has an informative feature" in only_table(tmp_path, "variation", delta=0.5).notes[-1]


def test_the_oracle_takes_the_last_checkpoint_and_says_what_it_read(tmp_path):
    write_run(tmp_path, [0.9, 0.8], [0.9, 0.3])
    write_run(tmp_path, [0.5, 0.5], [0.1, 0.4], draw=1)
    assert rows(only_table(tmp_path, "oracle")) == {"ERM": ["40.0"]}
    assert "reads the test domain" in only_table(tmp_path, "oracle").caption


def test_gaps_are_marked_and_named(tmp_path):
    for target in range(3):
        for trial, accuracy in enumerate([0.6, 0.8]):
            write_run(tmp_path, [0.9], [accuracy + target / 100], target=target, trial=trial)
    write_run(tmp_path, [0.9], [0.5], algorithm="IRM")
    write_run(tmp_path, [0.99], [0.99], algorithm="IRM", draw=7, done=False)
    table = only_table(tmp_path)
    assert rows(table) == {
        "ERM": ["70.0 ± 7.1", "71.0 ± 7.1", "72.0 ± 7.1", "71.0 ± 7.1", "70.0"],
        "IRM": ["50.0†", "X", "X", "X", "X"],
    }
    assert table.notes[:2] == [
        "† IRM on a: unfinished or failed: draw 7 (trial 0); no run (trial 1).",
        "† IRM on b: no run (trial 0, 1).",
    ]
    assert rows(only_table(tmp_path, spread="std"))["ERM"][0] == "70.0 ± 10.0"
    frame = Report(tmp_path, ["validation"]).frame()
    assert frame["n"].tolist() == [2, 2, 2, 1, 0, 0]
    assert frame.loc[0, ["mean", "std", "stderr"]].tolist() == pytest.approx([70, 10, 10 / 2**0.5])
    assert len(Report(tmp_path).records()) == 7


def test_an_uneven_search_is_marked_without_any_plan(tmp_path):
    for target, draw, algorithm in [(0, 0, "ERM"), (0, 1, "ERM"), (1, 0, "ERM"), (0, 0, "IRM"), (0, 0, "IRM")]:
        write_run(tmp_path, [0.9], [0.5], target=target, draw=draw, algorithm=algorithm, features=[[(0.5, 1)]])
    report = Report(tmp_path, ["validation", "variation"])
    notes = [cell["notes"].removesuffix(" (trial 0)") for cell in report.cells()[:4]]
    assert notes == ["", "no run of draw 1", "several runs of draw 0 were candidates", "no run"]
    assert "IRM: no run" in " ".join(report.tables()[-1].notes)


@pytest.mark.parametrize(
    "difference", [{"max_test_images": 9}, {"network": {"backbone": "resnet18", "pretrained": False}}]
)
def test_datasets_under_other_protocols_get_no_overall_average(difference, tmp_path):
    write_run(tmp_path, [0.9], [0.5], dataset="one", network={"backbone": "resnet18"})
    write_run(tmp_path, [0.9], [0.7], **{"dataset": "two", "network": {"backbone": "resnet18"}, **difference})
    assert Report(tmp_path, ["validation"]).tables()[-1].header == ["Algorithm", "one", "two"]


def test_an_average_over_some_of_the_domains_is_marked(tmp_path):
    for target in (0, 1):
        write_run(tmp_path, [0.9], [0.5], target=target)
    assert rows(only_table(tmp_path))["ERM"] == ["50.0", "50.0", "50.0†", "50.0†"]
    assert only_table(tmp_path).notes == ["† No run holds out c."]


@pytest.mark.parametrize(
    "difference",
    [{"network": {"backbone": "resnet18"}}, {"data": "1"}, {"max_test_images": 9}, {"holdout_fraction": 0.1}],
)
def test_other_protocols_get_other_tables(difference, tmp_path):
    write_run(tmp_path, [0.9], [0.5])
    write_run(tmp_path, [0.9], [0.7], trial=1, **difference)
    report = Report(tmp_path, ["validation"])
    assert sorted(cell["mean"] for cell in report.cells()) == [50, 70]
    assert len({sheet.title for sheet in report.sheets}) == 2


def test_averages_over_datasets(tmp_path):
    for name, accuracy in [("one", 0.6), ("two", 0.8)]:
        for target, trial in np.ndindex(3, 2):
            write_run(tmp_path, [0.9], [accuracy + target / 10 - trial / 50], target=target, trial=trial, dataset=name)
    assert rows(Report(tmp_path, ["validation"]).tables()[-1]) == {"ERM": ["69.0 ± 0.7", "89.0 ± 0.7", "79.0"]}


def test_dsi_s_row_pairs_marks_gains_and_intervals(tmp_path):
    trials = {
        "ERM": [(0.50, 0.70), (0.52, 0.74), (0.54, 0.72)],
        "IRM": [(0.40, 0.45), (0.50, 0.48), (0.60, 0.63)],
        "SD": [(0.5, 0.4)] * 3,
    }
    for algorithm, pairs in trials.items():
        for trial, (base, with_dsi) in enumerate(pairs):
            write_dsi(write_run(tmp_path, [0.9], [base], algorithm=algorithm, trial=trial), with_dsi)
    assert rows(only_table(tmp_path, spread="std")) == {
        "ERM": ["52.0 ± 1.6"],
        "ERM*": ["72.0 ± 1.6 ⇑"],
        "IRM": ["50.0 ± 8.2"],
        "IRM*": ["52.0 ± 7.9 ↑"],
        "SD": ["50.0 ± 0.0"],
        "SD*": ["40.0 ± 0.0"],
        "Average Gain": [f"+4.0 ± {np.std([20, 2, -10]):.1f}"],
    }
    base, with_dsi = 100 * np.array(trials["IRM"]).T
    interval = stats.ttest_rel(with_dsi, base).confidence_interval()
    gains = rows(detail(tmp_path, "DSI's gains"))
    assert gains["IRM*"][1:3] == ["+2.0", f"{interval.low:+.1f} to {interval.high:+.1f}"]
    half_width = 196 * np.std([1] * 10 + [-1] * 20 + [0] * 70) / 10
    methods = rows(Report(tmp_path, ["validation"]).tables()[1])
    assert methods["IRM*"][:2] == ["+2.0", f"[{interval.low:+.1f}, {interval.high:+.1f}]"]
    assert [own[-1] for own in methods.values()] == ["helps", "no clear gain", "hurts"]
    assert gains["SD*"][3:6] == [f"{-10 - half_width:+.1f} to {-10 + half_width:+.1f}", "60.0", "20.0"]


def test_dsi_on_a_model_that_no_longer_wins_is_not_shown(tmp_path):
    write_dsi(write_run(tmp_path, [0.8], [0.5]), 0.9)
    write_run(tmp_path, [0.9], [0.6], draw=1)
    table = only_table(tmp_path)
    assert rows(table) == {"ERM": ["60.0"], "ERM*": ["X"], "Average Gain": ["X"]}
    assert "DSI has not run on the checkpoint" in table.notes[-1]


def test_pooled_selection_regret_rank_correlation_and_winners(tmp_path):
    write_run(tmp_path, [0.90, 0.92], [0.3, 0.2], features=[[(0.5, 1)], [(0.9, 1)]])
    write_run(tmp_path, [0.85, 0.89], [0.6, 0.5], algorithm="IRM", features=[[(0.2, 1)], [(0.1, 1)]])
    write_run(tmp_path, [0.1, 0.1], [0.1, 0.1], algorithm="IRM", draw=3, features=[[(0.0, 0)]] * 2)
    rules = ["validation", "variation"]
    assert rows(Report(tmp_path, rules).tables()[-1]) == {
        "validation": ["20.0", "", ""],
        "variation": ["50.0", "+30.0", "no interval"],
    }
    quality = [[str(entry) for entry in row] for row in detail(tmp_path, "how well", rules).rows]
    assert quality[0] == ["validation", "ERM", "2", "10.0", "-1.00"]
    assert quality[-1] == ["variation", "all algorithms", "4", "10.0", "-0.20"]
    assert rows(detail(tmp_path, "winners"))["IRM"] == ["a", "0", "run001", "1", "lr 0", "50.0"]


def test_a_rule_s_gain_has_the_paired_interval_over_trials(tmp_path):
    accuracies = np.random.default_rng(0).uniform(0.3, 0.7, (4, 3, 2))  # By trial, test domain and checkpoint.
    for trial, target in np.ndindex(4, 3):
        features = [[(0.9, 1)], [(0.5, 1)], [(0.1, 1)]]
        test = [accuracies[trial, target, 0], accuracies[trial, target, 1], 0.0]
        write_run(tmp_path, [0.90, 0.899, 0.85], test, trial=trial, target=target, features=features)
    by_validation, by_variation = 100 * accuracies.mean(axis=1).T
    low, high = stats.ttest_rel(by_variation, by_validation).confidence_interval()
    shown = rows(Report(tmp_path, ["validation", "variation"]).tables()[-1])["variation"][-2:]
    assert shown == [f"{(low + high) / 2:+.1f}", f"[{low:+.1f}, {high:+.1f}]"]


PACS = {"dataset": "PACS", "domains": list("ACPS"), "network": {"backbone": "resnet50.tv_in1k", "freeze_bn": True}}
DIGITS = {"dataset": "ColoredMNIST", "network": {"backbone": "mnist_cnn"}, "image_size": 28}


@pytest.mark.parametrize(
    ("protocol", "published"),
    [
        (PACS, ["80.8"]),
        (PACS | {"differences": ["few"]}, []),
        (PACS | {"network": DIGITS["network"]}, []),
        (PACS | {"network": {"backbone": "cnn7"}, "image_size": 64}, []),
        (DIGITS, ["72.9"]),
        (DIGITS | {"image_size": 14}, []),
        (DIGITS | {"network": {"backbone": "mnist_cnn", "data_augmentation": True}}, []),
        (DIGITS | {"network": PACS["network"], "image_size": 224}, []),
    ],
)
def test_the_published_figure_stands_beside_ours_only_where_the_protocol_matches(protocol, published, tmp_path):
    path = write_run(tmp_path, [0.9], [0.8], target=1, steps=5001, **protocol) / layout.RESULTS
    path.write_text(json.dumps(json.loads(path.read_text()) | {"step": 5000}))
    assert re.findall(r"80\.0 / (\S+)", Report(tmp_path, ["validation"]).render(with_details=True))[:1] == published


def test_the_envelope_is_the_least_rising_bound():
    x, y = envelope(np.array([0.3, 0.1, 0.2, 0.4]), np.array([0.4, 0.2, 0.5, 0.9]))
    assert (x.tolist(), y.tolist()) == ([0.1, 0.2, 0.3, 0.4], [0.2, 0.5, 0.5, 0.9])


def test_an_empty_folder_and_a_newer_format_are_refused(tmp_path):
    with pytest.raises(UserError, match="holds no runs"):
        Report(tmp_path)
    path = write_run(tmp_path, [0.9], [0.5]) / layout.RESULTS
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UserError, match="upgrade oodbench"):
        Report(tmp_path)


def test_the_caption_counts_the_trials_that_the_cells_have(tmp_path):
    write_run(tmp_path, [0.9], [0.5])
    write_run(tmp_path, [0.9], [0.5], trial=1, target=1)
    assert "one trial. Trained by oodbench with cnn7 for 1 step." in only_table(tmp_path).caption
    write_run(tmp_path, [0.9], [0.5], trial=1)
    assert "mean of up to 2 trials" in only_table(tmp_path).caption
    write_run(tmp_path, [0.9], [0.5], target=1)
    assert "mean of 2 trials" in only_table(tmp_path).caption


def test_the_caption_names_each_denoiser_once(tmp_path):
    for trial, variant in enumerate(["ddpm", "wide"]):
        write_dsi(write_run(tmp_path, [0.9], [0.5], trial=trial), 0.6, variant)
    assert "DSI (the ddpm denoiser; wide: the ddpm denoiser)" in only_table(tmp_path).caption
