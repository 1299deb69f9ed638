"""Planning and reporting start quickly, because they import no torch."""

import subprocess
import sys

from tests.helpers import ROOT


def test_planning_and_reporting_import_no_torch():
    code = (
        "import sys, oodbench.collect_results, oodbench.sweep\n"
        "oodbench.sweep.main(['launch', 'demo', '--dry_run'])\n"
        "oodbench.reports.Report('results/published/pacs_dsi').render('html')\n"
        "print(sorted(sys.modules))"
    )
    modules = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "'oodbench.algorithms.irm'" in modules
    assert "'oodbench.reports.figures.dsi_plots'" in modules
    assert "'torch'" not in modules


def test_a_backbone_s_name_is_remembered_but_a_wrong_one_is_still_refused(tmp_path):
    code = (
        "import contextlib, sys, oodbench.sweep\n"
        "with contextlib.suppress(oodbench.core.errors.UserError):\n"
        "    oodbench.sweep.main(['launch', 'demo', '--dry_run', '--cache_dir', sys.argv[1], '--set', sys.argv[2]])\n"
        "print('timm' in sys.modules)"
    )
    outputs = [
        subprocess.check_output([sys.executable, "-c", code, tmp_path, f"hparams.backbone={name}"], text=True).split()
        for name in ("resnet34", "resnet34", "resnet35")
    ]
    assert [(output[0], output[-1]) for output in outputs] == [("stage", "True"), ("stage", "False"), ("True", "True")]
