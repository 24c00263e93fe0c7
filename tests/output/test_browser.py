"""The real TensorBoard, in a real browser."""

from pathlib import Path

import pytest
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import lightning_fk as fk
from tests.support.models import PROBE, Net, data, fit, loader
from tests.support.reports import CAUSE, SYMPTOM, history_of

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


def test_the_charts_pictures_and_finding_are_on_the_page():
    from playwright.sync_api import expect

    from scripts.browser import open_tab, tensorboard_page

    for _ in range(2):
        monitor = fk.FeatureKernelMonitor(layers=["<b>*", "body"], probe=loader(PROBE), drift=True)
        # So tiny a run may well overfit too.
        with pytest.warns(UserWarning, match="(dead_units|overfitting) at"):
            fit(Named(), monitor, val=loader(data(40)), logger=True, max_epochs=3)

    expect.set_options(timeout=30_000)
    with tensorboard_page(Path("lightning_logs"), 1440, 4000) as page:
        open_tab(page, "custom_scalars")
        cards = page.locator("tf-custom-scalar-multi-line-chart-card")

        def check_chart(title, tags):
            card = cards.filter(has=page.locator("tf-card-heading").get_by_text(title)).first
            expect(card.locator(".match-list-entry")).to_have_count(2 * len(tags))
            listed = " ".join(card.locator(".match-list-entry").all_text_contents())
            assert all(f"{tag} (version_{run})" in listed for tag in tags for run in (0, 1)), listed
            expect(card.locator("path.line[d*=L]").first).to_be_attached()

        for name in ("effective_rank", "rankme", "steady_residual", "rkhs_norm", "steady_bound"):
            check_chart(name, [f"fk_probe/{name}"])
        score = "linear_probe_accuracy"
        check_chart(score, [f"fk_probe/{score}", f"fk_val/{score}"])
        check_chart(
            "cka_to_start", [f"fk_probe/{at}cka_to_start" for at in (f"{LAYER}/", "body/", "")]
        )

        open_tab(page, "images")
        widths = {f"fk_val/{name}_plot": 600 for name in ("spectrum", "head_energy", "depth")}
        for name, width in (widths | {"fk_overview": 1300}).items():
            card = page.locator("tf-image-loader").filter(has_text=name).first
            expect(card.locator("img")).to_have_js_property("naturalWidth", width)

        open_tab(page, "text")
        texts = page.locator("tf-text-loader pre")
        expect(texts.filter(has_text=f"dead_units at {LAYER!r}").first).to_be_attached()
        # Only the first two groups are open at the start.
        page.locator("button.heading").filter(has_text="fk_verdict").click()
        expect(texts.filter(has_text="The features on the probe rows")).to_have_count(2)


def test_the_losses_come_first_and_the_signs_and_findings_are_on_the_page():
    from playwright.sync_api import expect

    from scripts.browser import open_tab, tensorboard_page

    with SummaryWriter("logs/run") as writer:
        history_of({10: 1.0, 20: 2.0, 30: 4.0}, {30: [CAUSE, SYMPTOM]}, writer)

    expect.set_options(timeout=30_000)
    with tensorboard_page(Path("logs"), 1440, 2000) as page:
        expect(page.locator("scalar-card").first).to_contain_text("train_loss")

        open_tab(page, "custom_scalars")
        cards = page.locator("tf-custom-scalar-multi-line-chart-card")
        expect(cards.first.locator("tf-card-heading")).to_contain_text("loss")
        expect(cards.first.locator(".match-list-entry")).to_have_count(2)
        blocks = cards.filter(has_text="weight_change")
        expect(blocks.locator(".match-list-entry")).to_have_count(4)
        expect(blocks.locator("path.line[d*=L]").first).to_be_attached()

        open_tab(page, "text")
        text = page.locator("tf-text-loader pre").first
        expect(text).to_contain_text(f"exploding at {CAUSE.module!r}, step 20:")
        expect(text).to_contain_text(f"dead_units at {SYMPTOM.module!r}, step 30, from exploding:")
