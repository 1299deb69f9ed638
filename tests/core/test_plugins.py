import importlib
import os
import py_compile
import sys

import pytest

from oodbench.core import plugins, sources
from oodbench.core.errors import UserError
from oodbench.core.hashing import digest
from oodbench.core.plugins import code_version, file_version, load_plugins
from oodbench.datasets import DATASETS

PLAIN = "import json, numpy\nfrom oodbench.datasets import Dataset\nclass Mine(Dataset): ...\ndef rule(): ...\n"
FILES = {
    "plugin.py": "import near\nfrom kit.base import Base\nclass Mine(Base):\n    def f(self):\n        import late\n"
    "        return late.VALUE\n",
    "near.py": "import importlib, plain.deep.leaf\nVALUE = 1\nimportlib.import_module('named')\n",
    "late.py": "import near\nVALUE = 1\n",
    "named.py": "VALUE = 1\n",
    "plain/deep/leaf.py": "VALUE = 1\n",
    "kit/__init__.py": "VALUE = 1\n",
    "kit/base.py": "from . import sibling\nfrom .inner.part import VALUE\nclass Base: VALUE = 1\n",
    "kit/sibling.py": "VALUE = 1\n",
    "kit/inner/__init__.py": "VALUE = 1\n",
    "kit/inner/part.py": "from .. import sibling\nVALUE = 1\n",
    "kit/unused.py": "VALUE = 1\n",
}
IMPORTED = [name for name in FILES if name not in ("plugin.py", "kit/unused.py")]


@pytest.fixture(autouse=True)
def restart(monkeypatch, tmp_path):
    """Forgets the test's modules, as starting Python again would."""
    path, read = list(sys.path), dict(sources._read)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def forget():
        for name, module in list(sys.modules.items()):
            if name in sources._read.keys() - read.keys() or str(tmp_path) in str(vars(module).get("__file__")):
                del sys.modules[name]
        sys.path[:] = path
        plugins._imports.clear()
        sources._read.clear()
        sources._read.update(read)
        for cached in (plugins._entry_points, plugins._installed_plugins):
            cached.cache_clear()

    yield forget
    forget()


def write(folder, files, newline="\n"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline=newline)
    return folder


def edit(path):
    """Keeps the size and the time, which is all that a .pyc file is checked against."""
    status = path.stat()
    path.write_text(path.read_text().replace("VALUE = 1", "VALUE = 2"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def load(folder, name="plugin.py"):
    load_plugins([folder / name])
    return sys.modules[plugins._name_for(folder / name)]


def test_built_in_classes_have_no_version():
    assert {
        version(DATASETS[name]) for version in (code_version, file_version) for name in ("PACS", "CdSprites-5")
    } == {None}


def test_a_lone_file_is_identified_by_its_text(tmp_path):
    module = load(write(tmp_path, {"plugin.py": PLAIN}, "\r\n"))
    assert code_version(module.Mine) == code_version(module.rule) == file_version(module.Mine) == digest(PLAIN)


def test_the_version_ignores_paths_line_endings_and_unused_modules(tmp_path, restart):
    before = code_version(load(write(tmp_path / "a", FILES)).Mine)
    restart()
    edit(write(tmp_path / "b", FILES, "\r\n") / "kit/unused.py")
    mine = load(tmp_path / "b").Mine
    mine().f()
    assert code_version(mine) == before
    assert file_version(mine) == digest(FILES["plugin.py"])


@pytest.mark.parametrize("name", IMPORTED)
def test_an_edited_import_is_refused_until_python_starts_again(tmp_path, restart, name):
    mine = load(write(tmp_path, FILES)).Mine
    before = code_version(mine)
    mine().f()
    edit(tmp_path / name)
    for use in (lambda: load(tmp_path), lambda: code_version(mine)):
        with pytest.raises(UserError, match=f"{name} has changed"):
            use()
    restart()
    assert code_version(load(tmp_path).Mine) != before


def test_the_code_that_runs_is_the_code_that_was_versioned(tmp_path):
    py_compile.compile(write(tmp_path, FILES) / "near.py")
    edit(tmp_path / "near.py")
    module = load(tmp_path)
    edit(tmp_path / "late.py")
    assert (module.near.VALUE, module.Mine().f()) == (2, 1)


@pytest.mark.parametrize("order", ["edit_then_import", "import_then_edit", "no_pyc"])
def test_old_code_that_the_caller_imported_is_refused(tmp_path, restart, order):
    write(tmp_path, {"plugin.py": "import near\n", "near.py": "def f():\n    VALUE = 1\n    return VALUE\n"})
    sys.path.append(str(tmp_path))
    sys.dont_write_bytecode = order == "no_pyc"
    if order == "edit_then_import":
        py_compile.compile(tmp_path / "near.py")
        edit(tmp_path / "near.py")
    assert importlib.import_module("near").f() == 1
    edit(tmp_path / "near.py")
    for _ in range(2):
        with pytest.raises(UserError, match=r"near\.py has changed"):
            load(tmp_path)
    restart()
    sys.path.append(str(tmp_path))
    importlib.import_module("near")
    assert load(tmp_path).near.f() == 2


def test_a_plug_in_that_failed_can_be_mended(tmp_path):
    with pytest.raises(SyntaxError):
        load(write(tmp_path, {"plugin.py": "import near\n", "near.py": "VALUE = \n"}))
    assert load(write(tmp_path, {"near.py": "VALUE = 2\n"})).near.VALUE == 2


def test_a_neighbour_comes_before_the_working_folder_and_is_never_mistaken(tmp_path):
    sys.path.insert(0, str(write(tmp_path / "cwd", {"near.py": "VALUE = 0\n"})))
    for value in (1, 2):
        write(tmp_path / str(value), {"plugin.py": "import near\n", "near.py": f"VALUE = {value}\n"})
    assert load(tmp_path / "1").near.VALUE == 1
    with pytest.raises(UserError, match="both imported as near"):
        load(tmp_path / "2")


def test_a_module_on_a_path_that_the_plug_in_adds_counts(tmp_path, restart):
    text = f"import sys\nsys.path.append({str(tmp_path / 'lib')!r})\nimport far\ndef rule(): ...\n"
    before = code_version(load(write(tmp_path, {"plugin.py": text, "lib/far.py": "VALUE = 1\n"})).rule)
    restart()
    module = load(write(tmp_path, {"lib/far.py": "VALUE = 22\n"}))
    assert code_version(module.rule) != before


@pytest.mark.parametrize("order", [("a.py", "b.py"), ("b.py", "a.py")])
def test_a_plug_in_that_another_imports_runs_once(tmp_path, order):
    write(tmp_path, {"a.py": "class A: ...\n", "b.py": "from a import A\nclass B(A): ...\n"})
    loaded = {name: load(tmp_path, name) for name in order}
    assert loaded["b.py"].A is loaded["a.py"].A
    assert code_version(loaded["b.py"].B) == digest("from a import A\nclass B(A): ...\n", ("a", "class A: ...\n"))


@pytest.mark.parametrize(("name", "counts"), [("mine/losses.py", True), ("theirs.py", False)])
def test_of_installed_packages_only_the_entry_points_own_counts(tmp_path, restart, name, counts):
    files = {
        "mine-1.dist-info/METADATA": "Name: mine\nVersion: 1\n",
        "mine-1.dist-info/entry_points.txt": "[oodbench.plugins]\nmine = mine\n",
        "mine/__init__.py": "import theirs\nfrom . import losses\nclass Mine(theirs.Base): ...\n",
        "mine/losses.py": "VALUE = 1\n",
        "theirs.py": "class Base: VALUE = 1\n",
    }
    site, versions = write(tmp_path / "site-packages", files), set()
    for _ in range(2):
        sys.path.append(str(site))
        plugins._entry_points.cache_clear()
        plugins._load_entry_points.cache_clear()
        load_plugins([])
        versions.add(code_version(sys.modules["mine"].Mine))
        edit(site / name)
        restart()
    assert len(versions) == 1 + counts


def test_a_class_that_a_neighbour_makes_depends_on_the_plug_in_that_asked(tmp_path, restart):
    factory = "def make(value):\n    return type('Mine', (), {'value': value})\n"
    write(tmp_path, {"near.py": factory, "plugin.py": "import near\nVALUE = 1\nMine = near.make(VALUE)\n"})
    before = code_version(load(tmp_path).Mine)
    restart()
    edit(tmp_path / "plugin.py")
    assert code_version(load(tmp_path).Mine) != before
