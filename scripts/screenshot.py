"""Run the demo, and save TensorBoard's Custom Scalars tab: screenshot FILE"""

import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path

from PIL import Image

from examples import digits
from scripts.browser import open_tab, tensorboard_page

WIDTH, HEIGHT = 1500, 900


def main(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        digits.main()
        with tensorboard_page(Path("lightning_logs"), WIDTH, HEIGHT) as page:
            open_tab(page, "custom_scalars")
            page.wait_for_timeout(3000)
            Image.open(io.BytesIO(page.screenshot())).quantize(128).save(target, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
