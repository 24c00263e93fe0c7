"""One rank of a launch in test_cuda.py: cuda_ranks.py BACKEND DEVICE..., a device for each rank"""

import os
import sys
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import MetricCollection

import lightning_fk as fk
from lightning_fk._lightning import internals
from tests.support import launched
from tests.support.ddp_shaping import share
from tests.support.handwritten import NAMES, weights
from tests.support.loops import task_loss
from tests.support.models import Net
from tests.support.penalties import call


def features_and_head(rows, width=48, dtype=torch.float32):
    """The same on every rank and device."""
    generator = torch.Generator().manual_seed(0)
    features, weight, bias = (
        torch.randn(shape, generator=generator).to(dtype)
        for shape in [(rows, width), (5, width), (5,)]
    )
    return features.relu() / torch.arange(1, width + 1).sqrt().to(dtype), weight, bias


def metric_values(features, weight, bias, device):
    metrics = MetricCollection(
        {
            "spectrum": fk.FeatureKernelSpectrum(),
            "centred": fk.FeatureKernelSpectrum(centered=True),
            "normalised": fk.FeatureKernelSpectrum(normalize=True),
            "norm": fk.RKHSNorm(),
            "bound": fk.OperatorNormBound(),
        }
    ).to(device)
    for batch in features.to(device).split(128):
        metrics.update(features=batch, weight=weight.to(device), bias=bias.to(device))
    return {name: value.cpu() for name, value in metrics.compute().items()}


def pooled_values(device, rank=0, ranks=1):
    """What the Metrics and the penalties give when the rows are dealt out to the ranks."""
    features, weight, bias = features_and_head(5000, dtype=torch.float64)
    features = features[rank::ranks]
    on_device = [tensor.to(device) for tensor in (features, weight, bias)]
    penalties = {name: call(name, *on_device).cpu() for name in NAMES}
    return metric_values(features, weight, bias, device) | penalties


def plain_loop(device, rank=0, ranks=1):
    """What a Tracker reports, and the weights that a Shaper leaves."""
    net = Net().to(device)
    model = DistributedDataParallel(net) if dist.is_initialized() else net
    tracker, shaper = fk.Tracker(model), fk.Shaper(model, "isotropy", 0.3)
    optimizer = net.configure_optimizers()
    for batch in share(rank, ranks):
        batch = [part.to(device) for part in batch]
        with tracker.watch("train", batch), shaper.watch(batch):
            loss = task_loss(model, batch)
        optimizer.zero_grad()
        (loss + shaper.loss()).backward()
        optimizer.step()
    values = tracker.report("train")
    tracker.close()
    shaper.close()
    return {"logged": values, "weights": weights(net).cpu()}


@contextmanager
def reaching_the_backend():
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        yield
    assert all_reduce.called


def main(backend, *names):
    devices, rank = [torch.device(name) for name in names], int(os.environ["LOCAL_RANK"])
    device, ranks = devices[rank], len(devices)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore("store", ranks)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60)
    )
    torch.save(pooled_values(device, rank, ranks), f"pooled_{rank}.pt")
    with reaching_the_backend():
        torch.save(plain_loop(device, rank, ranks), f"loop_{rank}.pt")
    strategy = DDPStrategy(parallel_devices=devices, process_group_backend=backend)
    # One rank would not pool, and so one card would never show the callbacks to NCCL.
    with reaching_the_backend(), patch.object(internals, "ranks_of", lambda _: (None, None)):
        launched.train(accelerator=device.type, strategy=strategy)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
