"""The pages that have code, and the package as a wheel."""

import shutil
import subprocess
import sys

from scripts.pages import DOCS, PAGES, ROOT, blocks

NEEDS_LIGHTLY = DOCS / "lightly.md"  # tests/ecosystem runs it.
WITH_CODE = [page for page in PAGES if blocks(page) and page != NEEDS_LIGHTLY]


def pip(*arguments):
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *offline], check=True)


def as_wheel(source):
    pip("wheel", source, "--wheel-dir", source / "dist")
    (wheel,) = source.glob("dist/lightning_fk-*.whl")
    return wheel


def as_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Package"]):
        subprocess.run([*git, *command], check=True)
    return f"git+{source.as_uri()}"


def installed(package, folder):
    """Where a copy of the project is, once pip has installed it as `package` within `folder`."""
    source, site = folder / "source", folder / "site"
    shutil.copytree(ROOT / "lightning_fk", source / "lightning_fk")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip("install", package(source), "--target", site)
    return site
