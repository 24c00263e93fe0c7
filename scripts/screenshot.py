"""Run the demo, and save TensorBoard's Custom Scalars tab over its Images tab: screenshot FILE"""

import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path

from PIL import Image

from examples import digits
from scripts.browser import open_tab, tensorboard_page

WIDTH, CHARTS_HEIGHT, PICTURES_HEIGHT, HEADER_HEIGHT = 1500, 836, 410, 120


def main(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        digits.main()
        with tensorboard_page(Path("lightning_logs"), WIDTH, CHARTS_HEIGHT) as page:
            open_tab(page, "custom_scalars")
            page.locator("tf-smoothing-input input:visible").last.fill("0")
            page.get_by_role("checkbox", name="Ignore outliers").click()
            page.mouse.click(100, CHARTS_HEIGHT - 10)
            page.wait_for_timeout(3000)
            charts = page.screenshot()
            open_tab(page, "images")
            page.wait_for_timeout(3000)
            pictures = page.screenshot(
                clip={"x": 0, "y": HEADER_HEIGHT, "width": WIDTH, "height": PICTURES_HEIGHT}
            )
    both = Image.new("RGB", (WIDTH, CHARTS_HEIGHT + PICTURES_HEIGHT))
    both.paste(Image.open(io.BytesIO(charts)))
    both.paste(Image.open(io.BytesIO(pictures)), (0, CHARTS_HEIGHT))
    both.quantize(128).save(target, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
