"""Chunks, bands and the path for accelerators, none of which may show in a value."""

import copy
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchmetrics import MetricCollection

import lightning_fk as fk
from lightning_fk._ranks import Ranks
from lightning_fk._stats.accumulator import Accumulator
from lightning_fk._stats.kernel import decomposition_of
from lightning_fk._stats.labels import LabelAccumulator
from lightning_fk._stats.rows import Rows
from lightning_fk._stats.supervised import nc1
from tests.support import dense
from tests.support.labelled import TRAIN, VAL, check, run, spoilt
from tests.support.reference import close


@pytest.fixture(params=[1, 2], ids=["NumPy's product", "torch's product"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.slow
@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("n", "d", "batch"), [(2500, 7, 1), (5000, 1100, 5000), (4500, 513, 100)])
def test_the_spectrum_across_chunks_and_bands(n, d, batch, dtype):
    features = (torch.randn(n, d) + torch.linspace(0, 30, n)[:, None]).to(dtype)
    features[n // 2, 0] = torch.inf
    metric = fk.FeatureKernelSpectrum(centered=True)
    for rows in features.split(batch):
        metric.update(rows)
    truth = np.cov(np.delete(features.double().numpy(), n // 2, axis=0).T, bias=True)
    with pytest.warns(UserWarning, match="1 feature rows"):
        found = metric.compute()
    assert_close(found, torch.tensor(np.linalg.eigvalsh(truth)).flip(0), rtol=1e-9, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
def test_constant_features_have_no_scatter(dtype):
    metric, row = fk.FeatureKernelSpectrum(centered=True), torch.randn(1, 9, dtype=torch.float64)
    for count in (700, 333, 1, 5000, 77):
        metric.update(row.to(dtype).expand(count, -1))
    assert not metric.compute().any()


def test_rows_that_wait_are_not_the_callers():
    metric, buffer = fk.FeatureKernelSpectrum(), torch.eye(2)
    metric.update(buffer)
    buffer.zero_()
    assert metric.compute().tolist() == [0.5, 0.5]


def assert_spectrum_of(metric, *batches):
    rows = torch.cat([batch.double() for batch in batches])
    assert metric.compute().tolist() == close(
        (torch.linalg.svdvals(rows) ** 2 / len(rows)).tolist()
    )


def twin_by_group(metric, first):
    twin = fk.FeatureKernelSpectrum()
    collection = MetricCollection({"a": metric, "b": twin})
    collection.update(first)
    assert len(collection.compute_groups) == 1
    return twin


def twin_by_copy(metric, first):
    metric.update(first)
    return copy.copy(metric)


@pytest.mark.parametrize("twin_of", [twin_by_group, twin_by_copy])
def test_metrics_that_shared_their_state_go_their_own_ways(twin_of):
    first, own, others = torch.randn(100, 4) + 3, 5 * torch.randn(3000, 4), torch.randn(100, 4)
    twin = twin_of(metric := fk.FeatureKernelSpectrum(), first)
    for batch in own.split(100):
        metric.update(batch)
    twin.update(others)
    assert_spectrum_of(metric, first, own)
    assert_spectrum_of(twin, first, others)


@pytest.mark.parametrize("take", [lambda m: m.metric_state, lambda m: m.state_dict()])
def test_a_state_that_was_taken_outlasts_updates_and_a_reset(take):
    metric, rows = fk.FeatureKernelSpectrum(), torch.randn(100, 4) + 3
    metric.persistent(True)
    metric.update(rows)
    state = take(metric)
    metric.reset()
    for _ in range(30):
        metric.update(torch.randn(100, 4))
    (other := fk.FeatureKernelSpectrum()).merge_state(state)
    assert_spectrum_of(other, rows)


def test_an_update_that_fails_loses_nothing():
    metric, rows = fk.FeatureKernelSpectrum(), torch.randn(2048, 4) + 3
    for batch in rows.split(128):
        metric.update(batch)
    with pytest.raises(RuntimeError, match=r"[Ss]parse"):
        metric.update(rows[:9].to_sparse())
    no_memory = mock.patch("lightning_fk._stats.triangle.plus_products", side_effect=MemoryError)
    with no_memory, pytest.raises(MemoryError):
        metric.update(rows[:9])
    assert_spectrum_of(metric, rows)


def test_waiting_batches_keep_their_own_precision():
    dtypes = torch.int64, torch.float16, torch.float64, torch.bfloat16, torch.float32
    metric, batches = fk.FeatureKernelSpectrum(), [(5e3 * torch.randn(9, 4)).to(t) for t in dtypes]
    with torch.autocast("cpu"):
        for batch in batches:
            metric.update(batch)
        assert_spectrum_of(metric, *batches)


def test_the_monitor_joins_batches_of_changing_kinds():
    """Masks, labels and dtypes come and go, within chunks and across them."""
    accumulator = Accumulator(normalize=False, keeps_raw=True, labels=LabelAccumulator(10, None))
    counted, labelled = [], []
    for i in range(40):
        rows = torch.randn(50, 3, 4).to(torch.float32 if i % 11 else torch.float16)
        keep = torch.rand(50, 3) < 0.7 if i > 30 else None
        labels = torch.randint(-1 if i > 20 else 0, 3, (50, 3)) if i != 25 else None
        accumulator.add([Rows(rows, keep, labels)])
        chosen = torch.ones(50, 3, dtype=torch.bool) if keep is None else keep
        counted.append(rows[chosen].double())
        labelled.append(torch.full((len(counted[-1]),), -1) if labels is None else labels[chosen])
    sample, _, with_classes, *_ = accumulator.totals()
    rows, labels = torch.cat(counted), torch.cat(labelled)
    assert_close(sample.second_moment(), rows.T @ rows / len(rows), rtol=1e-9, atol=0)
    assert nc1(with_classes.paired()).item() == close(
        dense.nc1(*(x[labels >= 0].numpy() for x in (rows, labels)))
    )


def test_a_small_batch_waits_without_a_single_call():
    accumulator, called = Accumulator(labels=LabelAccumulator(10, None)), []
    calls = [Rows(torch.randn(128, 128), None, torch.arange(128) % 10)]
    accumulator.add(calls)
    sys.setprofile(lambda frame, event, what: called.append((event, what or frame.f_code)))
    accumulator.add(calls)
    sys.setprofile(None)
    assert [what.co_name for event, what in called if event == "call"] == ["add"]
    assert {what.__name__ for event, what in called if event == "c_call"} == {
        "append",
        "prod",
        "setprofile",
    }
    assert accumulator.totals().sample.num_samples == 256


def test_totals_can_follow_any_outline():
    accumulator, rows = Accumulator(), torch.randn(9, 4)
    accumulator.add([Rows(rows)])
    outlines = [accumulator.outline()]
    for _ in range(2):
        assert_close(accumulator.totals(Ranks(), outlines).sample.mean, rows.double().mean(dim=0))


def test_a_wide_kernel_is_held_in_about_half_a_matrix_and_saved_whole():
    kernel = fk.FeatureKernel.from_features(torch.randn(9, 2048))
    assert decomposition_of(kernel).sample.triangle.numel() == 0.625 * 2048**2
    features = torch.randn(9, 600, dtype=torch.float64)
    fk.FeatureKernel.from_features(features).save("kernel.pt")
    assert_close(torch.load("kernel.pt")["sample"]["scatter"], 9 * features.T.cov(correction=0))
    assert_close(fk.FeatureKernel.load("kernel.pt").eigenvalues.sum(), features.square().sum() / 9)


def test_the_path_for_accelerators_gives_the_same_values(monkeypatch):
    train, val = spoilt(TRAIN, -100, 1100), spoilt(VAL, -100, 40)
    options = {"mask": lambda batch: batch[0][:, 0] < 1}
    on_cpu = run(train, val, **options)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    logged = run(train, val, **options)
    check(logged, *((x[x[:, 0] < 1], y[x[:, 0] < 1]) for x, y in (val, train)))
    assert_close(dict(logged), dict(on_cpu), rtol=1e-7, atol=1e-14)


def test_a_metric_reads_no_value_back():
    """A tensor on the meta device has no values, so any read would raise."""
    metric = fk.FeatureKernelSpectrum(normalize=True)
    for _ in range(12):
        metric.update(torch.zeros(400, 600, device="meta"))
    with pytest.raises(RuntimeError, match="meta"):
        metric.unit_num_samples.item()
