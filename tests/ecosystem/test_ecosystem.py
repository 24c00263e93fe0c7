"""Other people's models under a monitor with no argument, against hooks put on by hand."""

from functools import partial

import pytest
import torch

import lightning_fk as fk
from tests.ecosystem import runs
from tests.ecosystem.cases import CASES, At, ByHand, within_lengths

pytestmark = pytest.mark.ecosystem


def assert_right(run, places, **options):
    monitor, by_hand = fk.FeatureKernelMonitor(**options), ByHand(places)
    run(callbacks=[by_hand, monitor])
    assert {name for name in monitor.latest if name.startswith("train")} == places.keys()
    for name in places:
        kernel, rows = monitor.latest[name], torch.cat(by_hand.rows[name])
        assert (kernel.num_samples, kernel.num_features) == rows.shape
        expected = torch.linalg.svdvals(rows)[:3].square() / len(rows)
        # A map's mean is taken in float32.
        assert kernel.eigenvalues[:3].tolist() == pytest.approx(expected.tolist(), rel=1e-5)
    return monitor


@pytest.mark.parametrize(("run", "places"), CASES)
def test_with_no_argument(run, places):
    assert_right(run, places)


@pytest.mark.parametrize(
    ("run", "places", "mask"),
    [
        (
            partial(runs.forecaster, "TemporalFusionTransformer"),
            At("output_layer", within_lengths),
            "decoder_lengths",
        ),
        (
            partial(runs.forecaster, "DeepAR"),
            At("distribution_projector", within_lengths),
            "decoder_lengths",
        ),
    ],
    ids=["TFT", "DeepAR"],
)
def test_those_that_ask_for_a_mask(run, places, mask):
    with pytest.warns(UserWarning, match="Padding counts as rows"):
        run(callbacks=[fk.FeatureKernelMonitor()])
    assert_right(run, {"train": places}, mask=mask)


def test_a_graph_networks_own_linear_layer_has_norms():
    monitor = assert_right(partial(runs.graph_network, "GCN"), {"train": At("net.convs.2.lin")})
    assert monitor.latest["train"].summary()["rkhs_norm"] > 0


def test_the_stages_of_a_channels_last_model():
    run = partial(runs.timm_model, "swin_tiny_patch4_window7_224", img_size=64, size=64)
    stages = [At(f"net.layers.{i}", lambda x, _: x.mean(dim=(1, 2)), "forward") for i in range(4)]
    places = {"train": At("net.head.fc")} | {f"train/{at.module}": at for at in stages}
    assert_right(run, places, layers="auto")
