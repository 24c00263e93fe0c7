"""Fashion-MNIST (Xiao et al. 2017) and scikit-learn's digits, at 14×14 and split three ways."""

from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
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

    def batches(self, count: int | None = None) -> DataLoader:
        """`count` shuffled batches, or by default one pass over the images."""
        rows = TensorDataset(*self)
        order = RandomSampler(rows, num_samples=count and count * BATCH_SIZE)
        whole_batches = BatchSampler(order, BATCH_SIZE, drop_last=False)
        return DataLoader(rows, sampler=whole_batches, batch_size=None)


class Data(NamedTuple):
    train: Split
    validation: Split
    test: Split

    @classmethod
    def fashion_mnist(cls, folder: Path) -> "Data":
        """The last sixth of the official training set is for validation."""
        parts = [load(folder, name).tensors for name in ("train", "t10k")]
        images, labels = (torch.cat(pair) for pair in zip(*parts, strict=True))
        n = len(parts[0][1])
        return cls._cut(torch.nn.functional.avg_pool2d(images, 2), labels, [n * 5 // 6, n])

    @classmethod
    def digits(cls) -> "Data":
        """Enlarged from 8×8, with 997 images for training and 400 for each of the others."""
        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        images = torch.nn.functional.interpolate(pixels.view(-1, 1, 8, 8), 14, mode="bilinear")
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        return cls._cut(images[order].float(), labels[order], [997, 1397])

    def held_out(self) -> dict[str, Split]:
        return {"validation": self.validation, "test": self.test}

    @classmethod
    def _cut(cls, images: Tensor, labels: Tensor, ends: list[int]) -> "Data":
        """Standardised by the training images."""
        deviation, mean = torch.std_mean(images[: ends[0]])
        images = ((images - mean) / deviation).flatten(1)
        return cls(*map(Split, images.tensor_split(ends), labels.tensor_split(ends)))
