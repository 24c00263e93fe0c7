"""Fashion-MNIST (Xiao et al. 2017), pooled to 14×14, standardised and split three ways."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from examples.fashion_mnist import load

BATCH_SIZE = 128


class Split(NamedTuple):
    images: Tensor  # (n, 196)
    labels: Tensor  # (n,)

    def draw(self, n: int) -> "Split":
        chosen = torch.randperm(len(self.labels))[:n]
        return Split(self.images[chosen], self.labels[chosen])

    def with_flipped_labels(self, share: float) -> "Split":
        """The first `share` of the labels, each changed to one of the nine others."""
        labels, n = self.labels.clone(), round(share * len(self.labels))
        labels[:n] = (labels[:n] + torch.randint(1, 10, (n,))) % 10
        return Split(self.images, labels)

    def batches(self) -> DataLoader:
        rows = TensorDataset(*self)
        whole_batches = BatchSampler(RandomSampler(rows), BATCH_SIZE, drop_last=False)
        return DataLoader(rows, sampler=whole_batches, batch_size=None)


class Data(NamedTuple):
    train: Split
    validation: Split  # the last sixth of the official training set
    test: Split

    @classmethod
    def read(cls, folder: Path) -> "Data":
        images, labels = load(folder, "train").tensors
        test_images, test_labels = load(folder, "t10k").tensors
        n = len(labels) * 5 // 6
        images, test_images = (
            torch.nn.functional.avg_pool2d(part, 2).flatten(1) for part in (images, test_images)
        )
        deviation, mean = torch.std_mean(images[:n])
        images, test_images = (images - mean) / deviation, (test_images - mean) / deviation
        return cls(
            Split(images[:n], labels[:n]),
            Split(images[n:], labels[n:]),
            Split(test_images, test_labels),
        )
