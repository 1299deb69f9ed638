import pytest

from tests.helpers import dataset, write_images


@pytest.mark.parametrize(
    ("name", "folder", "domains"),
    [
        ("Office31", "office31", ["amazon/images", "dslr/images", "webcam/images"]),
        ("Office31", "office_31", ["amazon", "dslr", "webcam"]),
        ("OfficeCaltech", "Office_Caltech_DA_Dataset", ["amazon", "Caltech", "dslr", "webcam"]),
        ("NICOpp", "NICO++/NICO_DG", ["autumn", "dim", "grass", "outdoor", "rock", "water"]),
    ],
)
def test_folders_as_their_publishers_pack_them(name, folder, domains, tmp_path):
    for count, domain in enumerate(domains, start=1):
        write_images(tmp_path / folder, [domain], ("bike", "mug"), count=count, seed=count)
    contents = dataset(name, tmp_path).load(0)
    assert list(contents.classes) == ["bike", "mug"]
    assert [len(domain) for domain in contents.domains] == [2 * (env + 1) for env in range(len(domains))]
