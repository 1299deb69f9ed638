import pytest


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """The folder whose files switch the faults of faulty.py on."""
    folder = tmp_path / "faults"
    folder.mkdir()
    monkeypatch.setenv("FAULTS", str(folder))
    return folder
