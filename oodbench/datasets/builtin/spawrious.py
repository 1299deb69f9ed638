"""Spawrious: four breeds of dog, whose backgrounds give the breed away in training and mislead in the test."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from oodbench.core.errors import UserError
from oodbench.datasets.base import DATASETS, Contents, Dataset
from oodbench.datasets.reading import layouts
from oodbench.datasets.reading.index import Listing, index_listings

_CLASSES = ("bulldog", "corgi", "dachshund", "labrador")
_BREEDS = ("bulldog", "dachshund", "labrador", "corgi")
"""The order of each variant's backgrounds, and of the images in a domain."""
_PER_FOLDER = 3168


class _Portion(NamedTuple):
    """The first `limit` images of the folder batch/background/breed."""

    batch: int
    background: str
    breed: str
    limit: int | None


def _portions(batch: int, backgrounds: tuple[str, ...], limit: int | None = None) -> list[_Portion]:
    return [_Portion(batch, place, breed, limit) for place, breed in zip(backgrounds, _BREEDS, strict=True)]


class _Spawrious(Dataset):
    """Lynch et al., Spawrious: A Benchmark for Fine Control of Spurious Correlation Biases, 2023."""

    domain_names = ("Test", "SC_group_1", "SC_group_2")
    test_domain = "Test"
    expected_sizes = (8 * _PER_FOLDER, 4 * _PER_FOLDER, 4 * _PER_FOLDER)
    train_backgrounds: ClassVar[tuple[str, ...]]
    test_backgrounds: ClassVar[tuple[str, ...]]

    def portions(self) -> list[list[_Portion]]:
        """What each domain is made of."""
        raise NotImplementedError

    def listings(self) -> Mapping[str, Listing]:
        root, listings = self._root(), {}
        for name, portions in zip(self.domain_names, self.portions(), strict=True):
            rows = [(path, _CLASSES.index(portion.breed)) for portion in portions for path in _files(root, portion)]
            listings[name] = Listing([path for path, _ in rows], [label for _, label in rows])
        return listings

    def load(self, trial_seed: int) -> Contents:
        contents = index_listings(self, self.listings(), _CLASSES)
        differences = [
            f"{domain.name} has {len(domain):,} images, not the published {size:,}"
            for domain, size in zip(contents.domains, self.expected_sizes, strict=True)
            if len(domain) != size
        ]
        return replace(contents, differences=differences)

    def _root(self) -> Path:
        def fits(folder: Path) -> bool:
            return (folder / "0" / self.train_backgrounds[0]).is_dir()

        starts = layouts.children_named(self.data_dir, ["spawrious224", "spawrious"])
        root = self.data_dir if fits(self.data_dir) else layouts.find_folder(starts, fits)
        if root is None:
            raise UserError(
                f"{self.name} is not in {self.data_dir}: expected spawrious224/0/<background>/<breed>/. "
                "python -m oodbench.download can fetch it"
            )
        return root


def _files(root: Path, portion: _Portion) -> list[str]:
    """By name. DomainBed takes the file system's order, so its subsets differ between machines."""
    folder = root / str(portion.batch) / portion.background / portion.breed
    if not folder.is_dir() or not (files := list(filter(layouts.is_image, layouts.walk_files(folder)))):
        raise UserError(f"there are no images in {folder}")
    return files[: portion.limit]


class _OneToOne(_Spawrious):
    """Each breed has its own background in 97% of one training domain and 87% of the other."""

    filler: ClassVar[str]

    def portions(self) -> list[list[_Portion]]:
        domains = [_portions(0, self.test_backgrounds) + _portions(1, self.test_backgrounds)]
        for batch, share in enumerate((0.97, 0.87)):
            own = int(share * _PER_FOLDER)
            shared = _portions(batch, (self.filler,) * len(_BREEDS), _PER_FOLDER - own)
            domains.append(_portions(batch, self.train_backgrounds, own) + shared)
        return domains


class _ManyToMany(_Spawrious):
    """Each pair of breeds has two backgrounds, and swaps them between the training domains."""

    def portions(self) -> list[list[_Portion]]:
        def swapped(backgrounds: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(backgrounds[position] for position in (1, 0, 3, 2))

        return [
            _portions(0, self.test_backgrounds) + _portions(0, swapped(self.test_backgrounds)),
            _portions(0, self.train_backgrounds, _PER_FOLDER),
            _portions(0, swapped(self.train_backgrounds), _PER_FOLDER),
        ]


@DATASETS.register
class SpawriousO2OEasy(_OneToOne):
    registry_name = "SpawriousO2O_easy"
    train_backgrounds = ("desert", "jungle", "dirt", "snow")
    test_backgrounds = ("dirt", "snow", "desert", "jungle")
    filler = "beach"


@DATASETS.register
class SpawriousO2OMedium(_OneToOne):
    registry_name = "SpawriousO2O_medium"
    train_backgrounds = ("mountain", "beach", "dirt", "jungle")
    test_backgrounds = ("jungle", "dirt", "beach", "snow")
    filler = "desert"


@DATASETS.register
class SpawriousO2OHard(_OneToOne):
    registry_name = "SpawriousO2O_hard"
    train_backgrounds = ("jungle", "mountain", "snow", "desert")
    test_backgrounds = ("mountain", "snow", "desert", "jungle")
    filler = "beach"


@DATASETS.register
class SpawriousM2MEasy(_ManyToMany):
    registry_name = "SpawriousM2M_easy"
    train_backgrounds = ("desert", "mountain", "dirt", "jungle")
    test_backgrounds = ("dirt", "jungle", "mountain", "desert")


@DATASETS.register
class SpawriousM2MMedium(_ManyToMany):
    registry_name = "SpawriousM2M_medium"
    train_backgrounds = ("beach", "snow", "mountain", "desert")
    test_backgrounds = ("desert", "mountain", "beach", "snow")


@DATASETS.register
class SpawriousM2MHard(_ManyToMany):
    registry_name = "SpawriousM2M_hard"
    train_backgrounds = ("dirt", "jungle", "snow", "beach")
    test_backgrounds = ("snow", "beach", "dirt", "jungle")
