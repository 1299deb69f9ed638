"""A named dataset: found under --data_dir, with its counts checked."""

from oodbench.datasets import DATASETS, ImageFolder


@DATASETS.register
class Weather(ImageFolder):
    counts = {"sun": 40, "rain": 40, "snow": 40}  # the domains in order, with their expected sizes
    steps = 2001
