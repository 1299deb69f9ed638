"""Imports follow docs/architecture.md."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

from tests.helpers import ROOT


def imports_by_module():
    """Lazy and typing-only imports count too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("oodbench/**/*.py")
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imports[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[module] |= {name if name in paths else node.module for name in names}
    return {module: imported & paths.keys() for module, imported in imports.items()}


def imports_by_package():
    """A top-level module counts as a package."""

    def package(module):
        return module.removeprefix("oodbench.").partition(".")[0]

    imports = {}
    for module, imported in imports_by_module().items():
        imports.setdefault(package(module), set()).update({*map(package, imported)} - {package(module)})
    return imports


def test_there_is_no_cycle():
    for imports in (imports_by_module(), imports_by_package()):
        TopologicalSorter(imports).prepare()


def test_imports_point_down_the_table():
    rows = re.findall(r"^\| \w+ \| (.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    depth = {name: number for number, row in enumerate(rows) for name in re.findall(r"`(\w+)/?`", row)}
    imports, base = imports_by_package(), len(rows) - 1
    assert set() < depth.keys() <= imports.keys()
    upward = [
        (user, used) for user in imports for used in imports[user] if depth.get(used, base) < depth.get(user, base)
    ]
    assert upward == []


def test_planning_and_reporting_import_no_torch():
    code = (
        "import sys, oodbench.collect_results, oodbench.sweep\n"
        "oodbench.sweep.main(['launch', 'demo', '--dry_run'])\n"
        "oodbench.reports.Report('results/published/pacs_ddpm').render('html')\n"
        "print(sorted(sys.modules))"
    )
    modules = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "'oodbench.algorithms.irm'" in modules
    assert "'oodbench.reports.figures.dsi_plots'" in modules
    assert "'torch'" not in modules


def test_a_backbone_s_name_is_remembered_but_a_wrong_one_is_still_refused(tmp_path):
    code = (
        "import contextlib, sys, oodbench.sweep\n"
        "with contextlib.suppress(oodbench.errors.UserError):\n"
        "    oodbench.sweep.main(['launch', 'demo', '--dry_run', '--cache_dir', sys.argv[1], '--set', sys.argv[2]])\n"
        "print('timm' in sys.modules)"
    )
    outputs = [
        subprocess.check_output([sys.executable, "-c", code, tmp_path, f"hparams.backbone={name}"], text=True).split()
        for name in ("resnet34", "resnet34", "resnet35")
    ]
    assert [(output[0], output[-1]) for output in outputs] == [("stage", "True"), ("stage", "False"), ("True", "True")]
