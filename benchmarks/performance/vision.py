"""torchvision's ResNets, with their 1,000 classes, on random images."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torchvision.models import get_model

from benchmarks.performance import first_step, shaping
from benchmarks.performance.overhead import accelerator_rows, own_work_row
from benchmarks.performance.settings import BATCH, Epoch, Settings
from benchmarks.performance.table import Row
from benchmarks.performance.training import Workload, ready_batches


def resnet(
    depth: int, pixels: int, epoch: Epoch, device: str = "cpu", size: int = BATCH
) -> Workload:
    def batch() -> tuple[Tensor, Tensor]:
        images = torch.randn(size, 3, pixels, pixels, device=device)
        return images, torch.randint(1000, (size,), device=device)

    return Workload(
        f"ResNet-{depth}, {pixels} px, batch {size}",
        partial(get_model, f"resnet{depth}"),
        *(ready_batches(batch, count) for count in epoch),
        device=device,
    )


def resnet18_rows(settings: Settings) -> Iterator[Row]:
    for figures in (True, False):
        yield own_work_row(resnet(18, 64, settings.resnet_epoch), 0.01, figures)


def resnet18_step(images: int, pixels: int) -> Workload:
    return replace(resnet(18, pixels, Epoch(1, 0), size=images), val=None)


def resnet18_first_step_rows(settings: Settings) -> Iterator[Row]:
    yield first_step.memory_row(resnet18_step, settings.resnet_batch)


def shaping_rows(settings: Settings) -> Iterator[Row]:
    epoch = Epoch(shaping.WARM_UP_STEPS + settings.shaping_resnet_steps, 0)
    yield from shaping.rows(replace(resnet(18, 64, epoch), val=None), "fc", settings)


def resnet50_rows(settings: Settings) -> Iterator[Row]:
    workload = resnet(50, 224, settings.cuda_epoch, "cuda")
    yield from accelerator_rows(workload, settings.least_repeats)
