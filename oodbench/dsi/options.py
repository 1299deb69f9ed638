"""A DSI variant as one cell's jobs get it: with its source models, and where its files are."""

from pathlib import Path

from oodbench.core import layout
from oodbench.core.hashing import digest
from oodbench.core.settings import Settings
from oodbench.dsi.settings import CHANGE_NO_RESULT, Cascade, Variant
from oodbench.results.imported import job_spec
from oodbench.results.markers import stamp_of
from oodbench.results.posthoc import Member


def samples_file(portion_name: str) -> str:
    """Within a folder of logits, which all of a classifier's test domains share."""
    return f"figures/{portion_name}-{layout.SAMPLES}"


class Options(Settings):
    variant: Variant
    sources: list[list[str]]
    """Each source model's name, and the id of its fit or the checksum of the given model."""
    corruption: str | None = None
    """Of the test images."""

    @classmethod
    def of_job(cls, folder: Path) -> Options:
        spec = job_spec(folder)
        values = spec.get("options", spec)  # Format 1 had these keys at the top.
        return cls.parse({key: values[key] for key in cls.model_fields if key in values})

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.sources]

    def settings(self) -> list[Cascade]:
        return self.variant.settings(self.names)

    def model_folders(self, root: Path) -> dict[str, str]:
        return {
            name: self.variant.models.get(name) or str(root / layout.job_key("diffusion", job_id) / layout.MODEL)
            for name, job_id in self.sources
        }

    def model_versions(self, root: Path) -> list[str]:
        """These change when a source model is fitted again."""
        return [job_id + stamp_of(root / layout.job_key("diffusion", job_id)) for _, job_id in self.sources]

    def logit_folder(self, root: Path, classifier: Member) -> Path:
        """Named by what determines the logits, so that rules which pick the same model share them."""
        settings = self.variant.model_dump(
            exclude_defaults=True, exclude={"denoiser", "models", "groups", *CHANGE_NO_RESULT}
        )
        settings |= {"corruption": self.corruption} if self.corruption else {}
        return Path("transfer", f"logits-{digest(classifier, settings, self.names, self.model_versions(root))}")
