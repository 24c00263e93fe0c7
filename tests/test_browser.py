"""The real TensorBoard, in a real browser."""

from pathlib import Path

import pytest
from torch import nn

import lightning_fk as fk
from tests.models import PROBE, Net, data, fit, loader

pytestmark = pytest.mark.browser

# A pattern, Markdown and HTML, if any of them were read as such.
LAYER = "<b>a_b|c+_ **[x]"


class Named(Net):
    def __init__(self):
        super().__init__()
        self.add_module(LAYER, nn.ReLU())

    def forward(self, x):
        self.get_submodule(LAYER)(x - 9 * self.global_step)
        return super().forward(x)


def test_the_charts_pictures_and_alert_are_on_the_page():
    from playwright.sync_api import expect

    from scripts.browser import open_tab, tensorboard_page

    monitor = fk.FeatureKernelMonitor(layers=["<b>*"], probe=loader(PROBE), drift=True)
    with pytest.warns(UserWarning, match="units have died"):
        fit(Named(), monitor, val=loader(data(40)), logger=True, max_epochs=3)

    expect.set_options(timeout=30_000)
    with tensorboard_page(Path("lightning_logs"), 1440, 4000) as page:
        open_tab(page, "custom_scalars")
        cards = page.locator("tf-custom-scalar-multi-line-chart-card")

        def check_chart(title, tags, which="first"):
            card = getattr(
                cards.filter(has=page.locator("tf-card-heading").get_by_text(title)), which
            )
            expect(card.locator(".match-list-entry")).to_have_count(len(tags))
            listed = " ".join(card.locator(".match-list-entry").all_text_contents())
            assert all(f"{tag} " in listed for tag in tags), listed
            expect(card.locator("path.line[d*=L]").first).to_be_attached()

        sources = ["fk_train", "fk_val", "fk_probe"]
        check_chart("effective_rank", [f"{source}/effective_rank" for source in sources])
        check_chart("fk_val: gap", [f"fk_val/norm_{x}" for x in ("gap", "residual", "bound")])
        check_chart("linear_probe_accuracy", ["fk_val/linear_probe_accuracy"])
        check_chart("cka_to_start", ["fk_probe/cka_to_start"])
        expect(page.get_by_text(f"fk: Layer {LAYER}")).to_be_visible()
        check_chart("dead_units", [f"{source}/{LAYER}/dead_units" for source in sources], "last")

        open_tab(page, "images")
        for name in ("spectrum_plot", "head_energy_plot", "depth_plot"):
            card = page.locator("tf-image-loader").filter(has_text=f"fk_val/{name}")
            expect(card.locator("img")).to_have_js_property("naturalWidth", 600)

        open_tab(page, "text")
        expect(page.locator("tf-text-loader pre")).to_contain_text(f"At the output of {LAYER!r}")
