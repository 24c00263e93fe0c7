"""Run the code of the README and the tutorial, and save the pictures that they show."""

import io
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from scripts import pages
from scripts.browser import open_tab, tensorboard_page


def keep(picture: Path | io.BytesIO, name: str) -> None:
    """With a palette, a picture takes a third of the room."""
    with Image.open(picture) as image:
        few_colours = image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    few_colours.save(pages.DOCS / "images" / name, optimize=True)


def dashboard(logs: str) -> io.BytesIO:
    with tensorboard_page(Path(logs), 1500, 760) as page:
        open_tab(page, "custom_scalars")
        tab = page.locator("tf-custom-scalar-dashboard")
        tab.locator("tf-smoothing-input input").last.fill("0")
        page.wait_for_timeout(2000)
        tab.get_by_text("Ignore outliers").click()  # Last, since only this fits the axes again.
        page.wait_for_timeout(5000)
        return io.BytesIO(page.screenshot())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        pages.run(pages.README)
        keep(Path("overview.png"), "overview.png")
        keep(dashboard("lightning_logs"), "dashboard.png")

        pages.run(pages.DOCS / "tutorial.md")
        keep(dashboard("logs/plain"), "tutorial-dashboard.png")
        for name in ("plain", "comparison"):
            keep(Path(f"{name}.png"), f"tutorial-{name}.png")


if __name__ == "__main__":
    main()
