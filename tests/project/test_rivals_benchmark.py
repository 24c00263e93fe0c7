"""Our side of each race runs, and what stands in for a network gives the network's CKA."""

import pytest
import torch

from benchmarks.rivals import data, labels, layers
from tests.support.dense import unbiased_cka

CLASSES = torch.arange(200) % 5


@pytest.mark.parametrize("side", [0, 32])
def test_a_replay_has_the_cka_of_its_features(side):
    x = torch.randn(200, 12)
    networks = {"layer1.0": x[:, :8]}, {"layer1.0": x[:, 4:], "layer2.0": x.relu()}
    models = [layers.Replay(data.Features(network, CLASSES), side, 64) for network in networks]
    batches = list(zip(torch.arange(200)[:, None].split(64), CLASSES.split(64), strict=True))
    expected = [unbiased_cka(x[:, :8], rows) for rows in networks[1].values()]
    assert layers.by_ours(*models, batches)[0].tolist() == pytest.approx(expected, abs=1e-6)
    assert layers.by_the_formula(x[:, :8], x[:, 4:]) == pytest.approx(expected[0])


@pytest.mark.parametrize("noise", labels.NOISES)
def test_the_changed_labels_come_first(noise):
    noisy = labels.with_noise(CLASSES, noise, seed=0)
    ((_, scores, _),) = labels.by_ours(torch.eye(5)[CLASSES] + 0.1 * torch.randn(200, 5), noisy)
    assert scores[noisy != CLASSES].min() > scores[noisy == CLASSES].max()
