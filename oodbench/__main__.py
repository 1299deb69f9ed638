"""`python -m oodbench` lists the commands."""

import importlib
import sys

COMMANDS = ("sweep", "collect_results", "list_top_hparams", "predict", "export", "train", "download")

if __name__ == "__main__":
    print("Each command takes --help.\n")
    for name in COMMANDS:
        print(f"python -m oodbench.{name:<16} {importlib.import_module(f'oodbench.{name}').__doc__}")
    # `python -m oodbench sweep launch` did nothing, and must not pass for a success.
    sys.exit(0 if set(sys.argv[1:]) <= {"-h", "--help"} else 2)
