"""Run the scenarios on the CPU and then on the simulated device.

python -m tests.device.main MODE [SCENARIO ...]
"""

import logging
import os
import sys
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch.utils import _pytree as pytree

import lightning_fk as fk
from lightning_fk import _torch
from lightning_fk._probe import isolation
from tests.device import shaping, simulation
from tests.device.monitor_costs import waits_within_batches, work_for_each_number
from tests.device.scenarios import IMPOSSIBLE, SCENARIOS, Place, all_shaping, fitted
from tests.device.simulation import DEVICE, RULES


def attempted(scenario, place):
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "lightning_fk.*(failed|left out|not watched)")
            result = scenario(place)
        return {"result": pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), result)}
    except Exception:
        return {"error": traceback.format_exc()}


def with_a_failing_solver(place):
    RULES.solver_fails = True
    try:
        return fitted(place, lambda place: [fk.FeatureKernelMonitor(), *all_shaping(place)])
    finally:
        RULES.solver_fails = False


def broken_rules(place):
    x = torch.ones(3, device=place.device)
    attempts = {
        "mixing": lambda _: x + torch.ones(3),
        "NumPy": lambda _: x.numpy(),
        "indices": lambda _: torch.ones(3)[x.long()],
        "float64": lambda _: x.double(),
        "collective": lambda _: dist.is_initialized() and dist.all_reduce(torch.ones(3)),
    }
    return [name for name, attempt in attempts.items() if "error" in attempted(attempt, place)]


def main(mode):
    logging.disable(logging.INFO)
    rank, dtype, on_cpu = int(os.environ.get("LOCAL_RANK", 0)), torch.float64, dict
    scenarios = SCENARIOS | {"broken rules": broken_rules}
    if mode == "one rank":
        scenarios |= {"failing solver": with_a_failing_solver, "waits": waits_within_batches}
        scenarios |= {"work": work_for_each_number}
    isolation.PLAIN_TYPES.add(simulation.Simulated)  # It stands for a plain tensor on a GPU.
    if mode == "shaping":
        scenarios = shaping.SCENARIOS
    if mode == "no float64":
        dtype, RULES.has_float64 = torch.float32, False
        _torch.DEVICES_WITHOUT_FLOAT64.add(DEVICE.type)
    if mode == "two ranks":
        store, timeout = dist.FileStore("store", 2), timedelta(seconds=60)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
        on_cpu = lambda: {"strategy": DDPStrategy(), "devices": 2}  # noqa: E731
    scenarios = {name: run for name, run in scenarios.items() if (mode, name) not in IMPOSSIBLE}
    only = {name: run for name, run in scenarios.items() if name in sys.argv[2:]} or scenarios
    cpu = Place(torch.device("cpu"), dtype, on_cpu)
    expected = {name: attempted(run, cpu) for name, run in only.items() if name[-3:] != ".md"}
    if mode == "two ranks":
        simulation.turn_gloo_into_nccl()
    device = Place(DEVICE, dtype, simulation.trainer_settings)
    found = {name: attempted(run, device) for name, run in only.items()}
    torch.save({"expected": expected, "found": found}, f"rank_{rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1])
