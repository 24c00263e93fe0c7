"""Open a folder of logs in TensorBoard, on loopback, in the headless Chromium on PATH."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

from playwright.sync_api import Page, sync_playwright
from tensorboard import program

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@contextmanager
def tensorboard_page(logs: Path, width: int, height: int) -> Iterator[Page]:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        raise RuntimeError("Chromium is not on PATH. On Debian, run `apt-get install chromium`.")
    with _served(logs) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(address)
        yield page
        browser.close()


def open_tab(page: Page, plugin: str) -> None:
    page.locator(f".plugin-name[data-plugin-id={plugin}]").click()


@contextmanager
def _served(logs: Path) -> Iterator[str]:
    board = program.TensorBoard()
    options = {"host": "127.0.0.1", "port": 0, "load_fast": "false", "reload_task": "blocking"}
    board.configure(logdir=str(logs), reload_interval=0, **options)
    server = board._make_server()  # `launch` gives no way to stop it.
    Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server.get_url()
    finally:
        server.shutdown()
        server.server_close()
