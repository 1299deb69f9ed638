"""A stand-in for the Hugging Face cache, with the hub switched off."""

from huggingface_hub import constants


def cached_repository(monkeypatch, cache, repository):
    """The empty folder of the repository's snapshot."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    root, commit = cache / f"models--{repository.replace('/', '--')}", "a" * 40
    (root / "refs").mkdir(parents=True)
    (root / "refs/main").write_text(commit)
    (root / "snapshots" / commit).mkdir(parents=True)
    return root / "snapshots" / commit
