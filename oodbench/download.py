"""Download, unpack and check datasets."""

import logging
from collections.abc import Sequence
from pathlib import Path

from oodbench import cli
from oodbench.compute.machine import default_cache_dir
from oodbench.core.errors import UserError, unknown
from oodbench.datasets.download.fetching import check, install
from oodbench.datasets.download.sources import OPTIONAL_PARTS, SOURCES

log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(prog="python -m oodbench.download", description=__doc__)
    add = parser.add_argument
    add("--datasets", "--dataset", nargs="+", required=True, metavar="NAME", help=", ".join(SOURCES))
    add("--data_dir", type=Path, required=True)
    add("--archive", type=Path, action="extend", nargs="+", default=[], metavar="FILE", help="downloaded by hand")
    add("--mirror", metavar="URL", help="tried first, as URL/<archive name>")
    add("--check", action="store_true", help="download nothing: count and decode what is on disk")
    add("--cache_dir", type=Path, default=default_cache_dir())
    arguments = parser.parse(argv)
    if arguments.archive and (len(arguments.datasets) > 1 or arguments.check):
        raise UserError("--archive goes with one dataset, and not with --check")
    if not arguments.check:
        if strangers := [name for name in arguments.datasets if name not in SOURCES]:
            raise unknown("downloadable dataset", strangers[0], SOURCES)
        for name in arguments.datasets:
            install(SOURCES[name], arguments.data_dir, arguments.archive, arguments.mirror)
            for part in () if arguments.archive else OPTIONAL_PARTS.get(name, ()):
                try:
                    install(SOURCES[part], arguments.data_dir, mirror=arguments.mirror)
                except UserError as error:
                    log.warning("%s, as --dataset %s", error, part)
    as_published = True
    for name in arguments.datasets:
        if name in SOURCES and SOURCES[name].dataset is None:
            print(f"{name} is checked as part of the datasets that read it.")
            continue
        summary, differences = check(name, arguments.data_dir, arguments.cache_dir, decode=arguments.check)
        print(summary, *(f"  differs from the published dataset: {text}" for text in differences), sep="\n")
        as_published &= not differences
    return 0 if as_published else 1


if __name__ == "__main__":
    cli.run(main)
