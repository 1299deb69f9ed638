"""Files from the Hugging Face hub. The cache comes first, so that what was checksummed is what gets loaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from oodbench.core.errors import UserError


@contextmanager
def fetching(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client and its HTTP library have no common base for their errors.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"cannot get the weights or configuration of {model}: {reason.rstrip('.')}. Check the name. Without a "
            "connection, launch once where there is one, and share that Hugging Face cache through HF_HOME"
        ) from error


def hub_file(repository: str, names: Sequence[str], revision: str | None) -> Path:
    """The first of `names` that is cached, else the first that the repository has."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    with fetching(repository):
        for name in names:
            if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
                return Path(cached)
        for name in names:
            try:
                return Path(hf_hub_download(repository, name, revision=revision))
            except LocalEntryNotFoundError:  # The hub is out of reach.
                raise
            except EntryNotFoundError:
                continue
        raise FileNotFoundError(f"it has no {' or '.join(names)}")


def hub_folder(repository: str, patterns: Sequence[str], cached: bool) -> Path | None:
    """The repository's files that match. With `cached` nothing is fetched, and some of them may be missing."""
    from huggingface_hub import snapshot_download

    with fetching(repository), suppress(*([FileNotFoundError] if cached else [])):
        return Path(snapshot_download(repository, allow_patterns=list(patterns), local_files_only=cached))
    return None
