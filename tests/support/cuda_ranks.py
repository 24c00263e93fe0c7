"""One rank of a launch in test_cuda.py: cuda_ranks.py BACKEND DEVICE..., a device for each rank"""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torchmetrics import MetricCollection

import lightning_fk as fk
from tests.support import launched
from tests.support.handwritten import NAMES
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
    strategy = DDPStrategy(parallel_devices=devices, process_group_backend=backend)
    launched.train(accelerator=device.type, strategy=strategy)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
