"""On a GPU: the CPU's values, no waiting for the device within a batch, and both backends.

`FK_TEST_DEVICE=cpu` runs the same code with no GPU. That checks these tests, not the package.
"""

import os
from contextlib import contextmanager, nullcontext

import pytest
import pytorch_lightning as pl
import torch

import lightning_fk as fk
from benchmarks.performance.own_work import is_per_batch, metered
from tests.support import launched, sharded
from tests.support.cuda_ranks import features_and_head, metric_values, plain_loop, pooled_values
from tests.support.ddp_settings import floats
from tests.support.handwritten import NAMES, assert_same_weights
from tests.support.models import PROBE, Net, fit, loader, trained
from tests.support.penalties import call
from tests.support.processes import run_python
from tests.support.reference import assert_matches
from tests.support.tokens import BATCHES, Tagger, labelled_rows, padded_tokens

DEVICE = os.environ.get("FK_TEST_DEVICE", "cuda")
ON_DEVICE = {"accelerator": DEVICE, "devices": 1}


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"Needs {count} GPU(s).")


pytestmark = [needs_gpus(1)] if DEVICE == "cuda" else []


@contextmanager
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


MODES = {
    "plain": nullcontext,
    "TF32": tf32,
    "fp16 autocast": lambda: torch.autocast(DEVICE, torch.float16),
    "bf16 autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
}


def assert_same_values(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        tolerance = 1e-7 if name == "bound" else 1e-9
        torch.testing.assert_close(found[name], value, rtol=tolerance, atol=0, msg=name)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_metrics_give_the_cpus_values(mode, dtype):
    features, weight, bias = features_and_head(5000, dtype=dtype)
    features[700, 3], features[4000, 0] = torch.nan, torch.inf
    with pytest.warns(UserWarning, match="NaN or inf"):
        on_cpu = metric_values(features, weight, bias, "cpu")
    with pytest.warns(UserWarning, match="NaN or inf"), MODES[mode]():
        found = metric_values(features, weight, bias, DEVICE)
    assert_same_values(found, on_cpu)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rows", [20, 300], ids=["fewer rows than dimensions", "more rows"])
@pytest.mark.parametrize("name", NAMES)
def test_penalties_give_the_cpus_values_and_gradients(name, rows, mode):
    def value_and_gradients(device, context):
        inputs = [tensor.to(device).requires_grad_() for tensor in features_and_head(rows)]
        with context:
            value = call(name, *inputs)
            value.backward()
        return [value.detach().cpu(), *(x.grad.cpu() for x in inputs if x.grad is not None)]

    on_cpu = value_and_gradients("cpu", nullcontext())
    for found, expected in zip(value_and_gradients(DEVICE, MODES[mode]()), on_cpu, strict=True):
        # The results are rounded to float32. A product in TF32 or half precision is off by 1e-4.
        assert (found - expected).norm() <= 2e-6 * expected.norm()


def test_the_monitor_logs_the_cpus_values():
    def logged(**settings):
        monitor = fk.FeatureKernelMonitor(layers=["body.0"], probe=loader(PROBE))
        return floats(fit(Net(), monitor, **settings))

    found, on_cpu = logged(**ON_DEVICE), logged()
    assert found.keys() == on_cpu.keys()
    assert_matches(found, on_cpu)


SHAPERS = {name: lambda name=name: fk.SpectralRegularizer(name, 0.3) for name in NAMES} | {
    "rank": lambda: fk.SpectrumController(effective_rank=4),
    "cap": lambda: fk.SpectrumController(max_op_norm=0.01),
}


@pytest.mark.parametrize("shaper", SHAPERS)
def test_shaping_ends_with_the_cpus_weights(shaper):
    found = trained(Net(), SHAPERS[shaper](), **ON_DEVICE).cpu()
    assert_same_weights(found, trained(Net(), SHAPERS[shaper]()), unlike=trained(Net()))


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_the_monitor_is_exact_on_features_made_with_tf32_or_autocast(precision):
    model, batches = Tagger(), loader(labelled_rows(), None)
    settings = ON_DEVICE | {"precision": precision, "max_epochs": 1}
    with tf32():
        trainer = fit(model, fk.FeatureKernelMonitor(), train=batches, val=batches, **settings)
    head = model.head.cpu().requires_grad_(False)
    features = torch.cat(model.validation_features).cpu()
    truth = fk.FeatureKernel.from_features(features, weight=head.weight, bias=head.bias).summary()
    names = "num_samples", "op_norm", "trace", "effective_rank", "rankme", "rkhs_norm"
    assert_matches(floats(trainer), {name: truth[name] for name in names}, "fk_val/")


def test_the_monitor_is_exact_under_cuda_graphs():
    def logged(compiles):
        model = Net()
        if compiles:
            options = {"mode": "reduce-overhead"} if DEVICE == "cuda" else {"backend": "aot_eager"}
            model.forward = torch.compile(model.forward, **options)
        return floats(fit(model, fk.FeatureKernelMonitor(), **ON_DEVICE))

    assert_matches(logged(compiles=True), logged(compiles=False))


class SyncGuard(pl.Callback):
    """A meter that makes any wait for the device an error, within the monitor's per-batch hooks.

    The run's first training batch and each validation pass's first batch are exempt.
    """

    def __init__(self):
        self.guarded_batches = 0
        self._is_armed = False

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self._arm(trainer.current_epoch > 0 or batch_idx > 0)

    def on_validation_batch_start(self, trainer, model, batch, batch_idx):
        self._arm(batch_idx > 0)

    def _arm(self, is_armed):
        self._is_armed = is_armed
        self.guarded_batches += is_armed

    @contextmanager
    def __call__(self, hook):
        if not (self._is_armed and is_per_batch(hook) and DEVICE == "cuda"):
            yield
            return
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def fit_under_guard(monitor, batches):
    guard, batches = SyncGuard(), loader(batches, None)
    callbacks = guard, *metered(monitor, guard)
    fit(Tagger(), *callbacks, train=batches, val=batches, num_sanity_val_steps=0, **ON_DEVICE)
    return guard


@pytest.mark.parametrize(
    ("make_batches", "options", "rows_per_batch"),
    [
        pytest.param(labelled_rows, {}, 256, id="labels"),
        pytest.param(labelled_rows, {"layers": ["body.0"], "normalize": True}, 256, id="layers"),
        pytest.param(labelled_rows, {"max_rows": 100}, 100, id="max_rows"),
        pytest.param(padded_tokens, {}, 208, id="attention_mask"),
        pytest.param(padded_tokens, {"mask": lambda b: b["attention_mask"] > 0}, 208, id="mask"),
        pytest.param(padded_tokens, {"max_rows": 100}, 100, id="attention_mask and max_rows"),
    ],
)
def test_a_batch_never_waits_for_the_device(make_batches, options, rows_per_batch):
    monitor = fk.FeatureKernelMonitor(**options)
    guard = fit_under_guard(monitor, make_batches())
    assert guard.guarded_batches == (2 * BATCHES - 1) + 2 * (BATCHES - 1)
    for source in ("train", "val"):
        # Over 2,048 rows, so that a buffer of rows fills and is emptied under the guard.
        assert monitor.latest[source].num_samples == BATCHES * rows_per_batch > 2048


@needs_gpus(1)
def test_the_guard_notices_a_wait():
    monitor = fk.FeatureKernelMonitor(layers=["body.0"], transform=lambda x: x / x.max().item())
    # Once training is under way, the monitor turns any error of its own into a warning.
    with pytest.warns(UserWarning, match="synchronizing"):
        fit_under_guard(monitor, labelled_rows())


FIRST = "cuda:0" if DEVICE == "cuda" else DEVICE


@pytest.mark.parametrize(
    ("backend", "devices"),
    [
        pytest.param("gloo", [FIRST, FIRST], id="gloo, two ranks on one device"),
        pytest.param("gloo", [FIRST], id="gloo, one rank"),
        pytest.param("nccl", ["cuda:0"], id="NCCL, one rank", marks=needs_gpus(1)),
        pytest.param("nccl", ["cuda:0", "cuda:1"], id="NCCL, two ranks", marks=needs_gpus(2)),
    ],
)
def test_ranks_give_what_one_process_does_on_the_cpu(backend, devices, tmp_path):
    shared = {
        "WORLD_SIZE": str(len(devices)),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"),
        "NCCL_SOCKET_IFNAME": "lo",
    }
    ranks = range(len(devices))
    environments = [shared | {"LOCAL_RANK": str(rank)} for rank in ranks]
    run_python(
        "-m", "tests.support.cuda_ranks", backend, *devices, cwd=tmp_path, environments=environments
    )
    runs = [[torch.load(f"{kind}_{rank}.pt", "cpu") for kind in ("rank", "loop")] for rank in ranks]

    launched.train()
    alone, values = [torch.load("rank_0.pt"), plain_loop("cpu")], pooled_values("cpu")
    for rank, own in enumerate(runs):
        assert_same_values(torch.load(f"pooled_{rank}.pt"), values)
        for run, expected in zip(own, alone, strict=True):
            torch.testing.assert_close(run["weights"], expected["weights"], rtol=1e-9, atol=1e-12)
            assert run["logged"].keys() == expected["logged"].keys()
            assert_matches(run["logged"], expected["logged"])


@needs_gpus(2)
@pytest.mark.parametrize("sharding", ["fsdp2", *sharded.ZERO])
def test_sharding_by_each_frameworks_own_launcher(sharding, tmp_path):
    if sharding in sharded.ZERO:
        pytest.importorskip("deepspeed")
    on_gpus = {"SHARD_ON": "cuda", "DS_ACCELERATOR": "cuda", "NCCL_SOCKET_IFNAME": "lo"}
    on_gpus["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    names = [loop.__name__ for loop in sharded.LOOPS]
    launch = sharded.launch(tmp_path, sharding, *names, **on_gpus)
    for loop in sharded.LOOPS:
        for found in launch.results(loop.__name__):
            sharded.assert_close(found, sharded.outcome(loop, None))
