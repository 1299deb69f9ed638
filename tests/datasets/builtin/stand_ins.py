"""Small copies of the WILDS and Spawrious folders. Each WILDS picture shows its row number in its red channel."""

import numpy as np
import pandas as pd
from PIL import Image

BACKGROUNDS = ("beach", "desert", "dirt", "jungle", "mountain", "snow")
BREEDS = ("bulldog", "corgi", "dachshund", "labrador")


def guesses(rows, labels, n_classes):
    """A classifier that is wrong on every third row."""
    rows, labels = np.asarray(rows), np.asarray(labels)
    return np.where(rows % 3 == 0, (labels + 1 + rows // 3 % (n_classes - 1)) % n_classes, labels)


def _write(folder, table, files, name="metadata.csv", index=True):
    for row, file in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (row, 0, 0)).save(folder / file, "PNG")
    table.to_csv(folder / name, index=index)


def _camelyon(folder, random, n=80):
    center = random.permutation(np.arange(n) % 5)
    table = pd.DataFrame({"patient": [f"{20 * c + 4:03}" for c in center], "node": random.randint(5, size=n)})
    table = table.assign(x_coord=random.permutation(n) * 96, y_coord=random.randint(9999, size=n))
    table = table.assign(tumor=random.randint(2, size=n), slide=center, center=center, split=(random.rand(n) < 0.3) * 1)
    slides = "patient_" + table.patient + "_node_" + table.node.astype(str)
    places = "_x_" + table.x_coord.astype(str) + "_y_" + table.y_coord.astype(str)
    _write(folder, table, "patches/" + slides + "/patch_" + slides + places + ".png")


def _fmow(folder, random, n=200):
    regions = {"BRA": "Americas", "FJI": "Oceania", "FRA": "Europe", "JPN": "Asia", "NAM": "Africa"}
    years = [2015, *range(2002, 2013), *random.choice([2005, 2012, 2013, 2015, 2016, 2017], n - 12)]
    moments = random.choice(["01-01T00:00:00Z", "12-31T23:59:59.643Z"], n)
    table = pd.DataFrame(
        {
            "split": ["seq", *["train"] * 11, *random.choice(["train", "val", "val", "test", "test", "seq"], n - 12)],
            "img_path": "unused",
            "category": random.choice(["airport_hangar", "airport", "airport_terminal"], n),
            "timestamp": [f"{year}-{moment}" for year, moment in zip(years, moments, strict=True)],
            "country_code": ["JPN", *random.choice([*regions, "KO-"], n - 1)],
        }
    )
    files = {row: f"images/rgb_img_{row}.png" for row in table.index[table.split != "seq"]}
    _write(folder, table, files, "rgb_metadata.csv", index=False)
    mapping = pd.DataFrame({"alpha-2": "NA", "alpha-3": list(regions), "region": list(regions.values())})
    mapping.to_csv(folder / "country_code_mapping.csv", index=False)


def _iwildcam(folder, random, n=90):
    """Camera 11 has one picture and none held out, and the test cameras never see the last species."""
    cameras = np.array([11, *random.permutation(np.arange(n - 1) % 11)])
    seen = np.array(["train", *random.choice(["train", "train", "train", "id_val", "id_test"], n - 1)])
    splits = np.select([np.isin(cameras, [0, 4, 7]), np.isin(cameras, [1, 5])], ["test", "val"], seen)
    table = pd.DataFrame({"split": splits, "location_remapped": cameras, "location": 500 - cameras})
    table = table.assign(sequence_remapped=np.arange(n), y=random.randint(np.where(splits == "test", 3, 4)))
    table = table.assign(datetime="2013-06-05 05:44:19.000", filename=[f"{k:x}.jpg" for k in random.permutation(n)])
    _write(folder, table, "train/" + table.filename)
    names = ["tayassu pecari", "empty", "unused", "puma concolor", "dasyprocta punctata"]
    categories = pd.DataFrame({"y": [1, 0, 99999, 3, 2], "category_id": range(5), "name": names})
    categories.to_csv(folder / "categories.csv", index=False)


def _waterbirds(folder, random, n=96):
    kinds = random.permutation(n)
    table = pd.DataFrame({"img_id": np.arange(n) + 1, "img_filename": [f"00{k % 7}.Species/{k}.jpg" for k in kinds]})
    table = table.assign(y=kinds % 2, split=kinds // 4 % 3, place=kinds // 2 % 2, place_filename="/o/ocean/1.jpg")
    _write(folder, table, table.img_filename, index=False)


def write_wilds(root):
    writers = {
        "camelyon17_v1.0": _camelyon,
        "fmow_v1.1": _fmow,
        "iwildcam_v2.0": _iwildcam,
        "waterbirds_v1.0": _waterbirds,
    }
    for name, write in writers.items():
        write(root / name, np.random.RandomState(0))
    return root


def write_spawrious(root, count, write):
    """Every folder links to the same `count` files, each made by `write(path, number)`."""
    (pool := root / "pool").mkdir()
    for number in range(count):
        write(pool / f"{number:04}.png", number)
    for batch in "01":
        for background in BACKGROUNDS:
            (folder := root / "spawrious224" / batch / background).mkdir(parents=True)
            for breed in BREEDS:
                (folder / breed).symlink_to(pool)
    return root
