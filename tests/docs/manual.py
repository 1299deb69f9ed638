"""The manual's pages, and the code in them."""

import re

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def but(*names):
    return [path for path in PAGES if path.name not in names]
