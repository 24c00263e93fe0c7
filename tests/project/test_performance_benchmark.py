"""The performance benchmark runs, compares like with like, and meters what it says it does."""

import gc
import mmap
import os
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

import lightning_fk as fk
from benchmarks.performance import __main__ as command
from benchmarks.performance import (
    first_step,
    memory,
    mlp,
    overhead,
    processes,
    ranks,
    shaping,
    spectrum,
)
from benchmarks.performance.features import checked_error, our_spectrum, relu_features
from benchmarks.performance.own_work import FORWARD_HOOKS, metered
from benchmarks.performance.settings import SMALL, Epoch
from benchmarks.performance.table import added_at_most, at_most, faster_by
from benchmarks.performance.timing import in_turns
from benchmarks.performance.training import seconds_to_fit
from tests.support import reference
from tests.support.processes import run_python


@pytest.fixture(autouse=True)
def _without_full_collections(monkeypatch):
    """They steady the figures, but take longer than these tiny runs."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


@pytest.fixture
def run_command(monkeypatch, capsys):
    """In this process, and with none of the command's settings left behind in it."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(command, "silence_lightning", lambda: None)
    monkeypatch.setattr(processes, "call_for_memory", processes.call_here)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", *arguments])
        command.main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("part", "rows", "rows_without_memory"),
    [
        ("spectrum", 8, 8),
        ("report", 5, 5),
        ("counts", 3, 3),
        ("mlp", 3, 3),
        ("first-step", 1, 1),
        ("scaling", 4, 3),
        ("wide", 4, 1),
    ],
)
@pytest.mark.filterwarnings("ignore:lightning_fk. no_signal")  # The labels are random.
def test_a_part_prints_its_rows(run_command, part, rows, rows_without_memory):
    machine, table = run_command("--small", part).split("\n\n")
    assert torch.__version__ in machine
    assert {line.count("|") for line in table.splitlines()} == {7}
    assert len(table.splitlines()) - 2 == (rows if memory.IS_MEASURABLE else rows_without_memory)


@pytest.mark.slow
@pytest.mark.skipif(not memory.IS_MEASURABLE, reason="Memory is read from Linux's /proc.")
@pytest.mark.parametrize(
    ("part", "package"),
    [("first-step-llama", "transformers"), ("first-step-resnet", "torchvision")],
)
def test_the_first_steps_memory_is_measured(run_command, part, package):
    pytest.importorskip(package)
    assert "MiB against" in run_command("--small", part)


def test_the_first_step_is_metered_with_all_that_the_monitor_does_in_it(monkeypatch):
    events = []

    @contextmanager
    def meter():
        events.append("start")
        yield
        events.append("end")

    class Monitor(fk.FeatureKernelMonitor):
        def on_train_batch_start(self, *args):
            events.append("before")
            super().on_train_batch_start(*args)

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            events.append("after")

    monkeypatch.setattr(fk, "FeatureKernelMonitor", lambda: Monitor(figures=False))
    first_step.fit_under(meter(), first_step.unrolled(2), is_monitored=True)
    assert events == ["start", "before", "after", "end"]


def test_the_command_loads_no_blas_before_it_has_set_the_threads(tmp_path):
    script = "import sys, benchmarks.performance.__main__; print(*sys.modules)"
    assert not {"numpy", "torch"} & set(run_python("-c", script, cwd=tmp_path).split())


def test_the_cuda_mode_says_that_it_has_no_device(run_command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no CUDA device" in run_command("--device", "cuda")


def test_a_run_that_cannot_finish_does_not_start(run_command, capsys):
    with pytest.raises(SystemExit):
        run_command("spectrum", "nonsense")
    printed = capsys.readouterr()
    assert "no part 'nonsense'" in printed.err
    assert not printed.out


def test_the_rows_of_the_cuda_mode_run_on_the_cpu():
    rows = overhead.accelerator_rows(mlp.workload(Epoch(2, 1)), pairs=1)
    assert [row.target for row in rows] == ["at most 1% more time"] * 2 + [""]


def test_every_penalty_and_both_controllers_act_on_the_stand_in():
    rows = list(shaping.rows(mlp.workload(Epoch(3, 1)), "4", SMALL))
    assert len({row.work for row in rows}) == 9


def test_a_controller_that_rests_is_not_timed():
    stand_in = shaping.stand_in_for([relu_features(16, 8)], outputs=3, steps=3)
    with pytest.raises(RuntimeError, match="added no gradient"):
        shaping.seconds_a_step(stand_in, lambda: fk.SpectrumController(max_op_norm=1e9))


def test_all_routes_give_the_dense_spectrum():
    features = relu_features(12, 4)
    truth = reference.spectrum(features)
    floors = [spectrum.floor(features.double().numpy(), name) for name in spectrum.EIGENSOLVERS]
    for found in (*floors, our_spectrum(features.split(5))):
        assert found.tolist() == reference.close(truth["eigenvalues"])
    in_float32 = spectrum.store_and_svd(features.split(5))
    assert in_float32.tolist() == pytest.approx(truth["eigenvalues"], rel=1e-4)


@pytest.mark.parametrize("wrong", [1.001e-6, np.nan])
def test_routes_that_disagree_are_not_compared(wrong):
    with pytest.raises(RuntimeError, match="disagree"):
        checked_error("the spectrum", [1, wrong], [1, 1e-6], tolerance=1e-7)


@pytest.mark.parametrize(
    ("target", "good", "bad"),
    [(at_most(1.3), 1.2, 1.4), (faster_by(1.5), 1.6, 1.4), (added_at_most(0.01), 0.009, 0.011)],
)
def test_the_median_decides(target, good, bad):
    assert "| met |" in str(target.row("", "", [bad, good, good], ""))
    assert "missed" in str(target.row("", "", [good, bad, bad], ""))


def test_the_sides_take_turns_at_going_first():
    clock = iter(range(6)).__next__
    assert in_turns({"a": clock, "b": clock}, least_rounds=3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_the_meter_sees_the_monitors_hooks_and_not_the_model():
    calls, running, around_transform = Counter(), [], []

    @contextmanager
    def meter(hook):
        calls[hook] += 1
        running.append(hook)
        yield
        running.pop()

    def transform(output):
        around_transform.append(list(running))
        return output

    class Layer(torch.nn.Linear):
        def forward(self, inputs):
            assert not running
            return super().forward(inputs)

    def network():
        return torch.nn.Sequential(Layer(196, 12), torch.nn.Linear(12, 10))

    monitor = fk.FeatureKernelMonitor(
        "network.1", layers=["network.0"], transform=transform, figures=False
    )
    seconds_to_fit(replace(mlp.workload(Epoch(3, 2)), network=network), *metered(monitor, meter))
    assert [len(hooks) for hooks in around_transform] == [1] * 5
    assert calls[FORWARD_HOOKS] >= 2 * 5
    assert calls["teardown"] == 1


@pytest.mark.skipif(not memory.IS_MEASURABLE, reason="Memory is read from Linux's /proc.")
def test_a_peak_is_seen_after_it_has_been_freed_and_then_forgotten():
    rises, size = [], 64 * 2**20
    for length in (size, 1):
        # Fresh pages, since malloc may hand out resident ones that an earlier test has freed.
        with memory.noting_rise(rises), mmap.mmap(-1, length) as block:
            np.frombuffer(block, np.uint8).fill(1)
    assert rises == pytest.approx([size, 0], abs=size / 4)


def test_a_report_is_timed_among_ranks_and_alone():
    ((shared, alone),) = ranks.seconds_on_a_rank(0, 1, "store", 16, 1)
    assert min(shared, alone) > 0


def test_a_result_comes_back_from_another_process():
    assert processes.call("table.mebibytes", 2**21) == "2.0 MiB"
