"""The pages that have code, and the package as a wheel."""

import subprocess
import sys

from scripts.pages import DOCS, PAGES, blocks

NEEDS_LIGHTLY = DOCS / "lightly.md"  # tests/ecosystem runs it.
WITH_CODE = [page for page in PAGES if blocks(page) and page != NEEDS_LIGHTLY]


def pip(*arguments):
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *offline], check=True)


def as_wheel(source):
    pip("wheel", source, "--wheel-dir", source / "dist")
    (wheel,) = source.glob("dist/lightning_fk-*.whl")
    return wheel
