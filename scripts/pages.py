"""The pages of the manual, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]


def read(page: Path) -> str:
    return page.read_text(encoding="utf-8")


def blocks(page: Path, language: str = "python") -> list[str]:
    return re.findall(rf"^ *```{language}\n(.*?)```", read(page), re.DOTALL | re.MULTILINE)


def run(page: Path, **given: object) -> dict[str, object]:
    """Run the page's Python blocks in order, as one script, and return its variables."""
    variables = {"__name__": "__main__", **given}
    for block in blocks(page):
        exec(block, variables)
    return variables
