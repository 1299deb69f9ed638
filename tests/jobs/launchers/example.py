import re
import tomllib

from tests.helpers import ROOT


def documented_slurm():
    """The `[slurm]` table of the example sweep file in the docs."""
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(encoding="utf-8"), re.DOTALL)
    return tomllib.loads(next(block for block in blocks if "[slurm]" in block))["slurm"]
