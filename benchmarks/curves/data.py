"""Two sets of small grey images, each split three ways."""

from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from examples.fashion_mnist import load

CLASSES = 10


class Split(NamedTuple):
    images: Tensor  # (n, side, side)
    labels: Tensor

    def first(self, n: int) -> "Split":
        return Split(self.images[:n], self.labels[:n])

    def with_random_labels(self, share: float) -> "Split":
        is_replaced = torch.rand(len(self.labels)) < share
        others = torch.randint_like(self.labels, CLASSES)
        return Split(self.images, torch.where(is_replaced, others, self.labels))

    def loader(self, batch_size: int, shuffle: bool = False) -> DataLoader:
        return DataLoader(TensorDataset(*self), batch_size, shuffle)


class Data(NamedTuple):
    train: Split
    validation: Split  # which the monitor sees
    test: Split  # which it does not

    @classmethod
    def of(cls, images: Tensor, labels: Tensor, sizes: list[int]) -> "Data":
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        images = (images - images.mean()) / images.std()
        return cls(
            *(Split(images[part], labels[part]) for part in order[: sum(sizes)].split(sizes))
        )


def fashion_mnist(folder: Path) -> Data:
    """Xiao et al. 2017, pooled to 14×14."""
    images, labels = load(folder, "train").tensors
    return Data.of(torch.nn.functional.avg_pool2d(images, 2)[:, 0], labels, [4000, 2000, 5000])


def digits() -> Data:
    """The 8×8 digits of Alpaydin and Kaynak 1998, as scikit-learn bundles them."""
    found = load_digits()
    return Data.of(torch.tensor(found.images).float(), torch.tensor(found.target), [900, 400, 497])
