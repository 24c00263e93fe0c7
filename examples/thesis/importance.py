"""Figure 4.3 of Marshall (2023): the eigenvalues rank the Mercer features by their use.

The thesis used MNIST, CIFAR-10 and ImageNet. This uses Fashion-MNIST (Xiao et al. 2017), or --data.
"""

import argparse
import importlib.util
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_fk as fk
from examples.fashion_mnist import CNN, DEBIAN_FOLDER, load


class ResNet18(nn.Module):
    """With its ImageNet weights, for images in [0, 1] of any size."""

    def __init__(self, size: int) -> None:
        import timm

        super().__init__()
        self.network, self.size = timm.create_model("resnet18.a1_in1k", pretrained=True), size

    def forward(self, images: Tensor) -> Tensor:
        config = self.network.pretrained_cfg
        mean, deviation = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
        images = nn.functional.interpolate(images, self.size, mode="bilinear")
        return self.network((images - mean) / deviation)


def read(path: Path) -> list[TensorDataset]:
    if path.suffix != ".npz":
        return [load(path, "train"), load(path, "t10k")]
    arrays, splits = np.load(path), []
    for split in ("train", "test"):
        images, labels = torch.tensor(arrays[f"x_{split}"]), torch.tensor(arrays[f"y_{split}"])
        images = images.reshape(*images.shape[:3], -1).movedim(-1, 1) / 255
        splits.append(TensorDataset(images, labels.flatten().long()))
    return splits


def trained_cnn(train: TensorDataset) -> nn.Module:
    images, labels = train.tensors
    model = CNN()
    model.convolutions[0] = nn.Conv2d(images.shape[1], 16, 3, stride=2, padding=1)
    model.dense[1], model.head = nn.LazyLinear(64), nn.Linear(64, int(labels.max()) + 1)
    model(images[:2])
    trainer = pl.Trainer(devices=1, max_epochs=3, limit_val_batches=0, barebones=True)
    trainer.fit(model, DataLoader(train, batch_size=128, shuffle=True))
    return model


def report(name: str, model: nn.Module, splits: list[TensorDataset], axes: Axes) -> None:
    loaders = [DataLoader(split, batch_size=250) for split in splits]
    kernel = fk.feature_kernel(model, loaders[0])
    train, test = (
        (fk.analysis.features_of(kernel, model, loader), split.tensors[1])
        for loader, split in zip(loaders, splits, strict=True)
    )
    found = fk.analysis.importance(kernel, train, test)
    curves = {"first k": found.first, "last k": found.last}
    if isinstance(model, CNN):  # ResNet-18's head is for ImageNet's classes.
        curves["own head, first k"] = found.head

    counts = sorted({min(k, kernel.rank) for k in (1, 5, 10, 20, kernel.rank // 2, kernel.rank)})
    print(f"\n{name}: {kernel}\n{'k':18}", *(f"{k:6}" for k in counts))
    for label, curve in curves.items():
        print(f"{label:18}", *(f"{100 * curve[k - 1]:6.1f}" for k in counts))
        axes.plot(range(1, kernel.rank + 1), 100 * curve, label=label)
    axes.set(title=name, xlabel="Mercer features, k", ylabel="test accuracy (%)", ylim=(0, 100))
    axes.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=DEBIAN_FOLDER,
        help="a folder of MNIST-style .gz files, or a .npz with x_train, y_train, x_test and "
        "y_test, images (n, height, width[, 3]) from 0 to 255; default: %(default)s",
    )
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--size", type=int, default=64, help="of the images for ResNet-18")
    parser.add_argument("--no-resnet", action="store_true")
    options = parser.parse_args()
    if not options.no_resnet and importlib.util.find_spec("timm") is None:
        raise SystemExit("ResNet-18 needs timm. Install the `pretrained` extra, or --no-resnet.")

    pl.seed_everything(0, verbose=False)
    train, test = read(options.data)
    splits = [TensorDataset(*train[torch.randperm(len(train))[: options.samples]]), test]
    models = {"CNN, trained on this data": trained_cnn(train)}
    if not options.no_resnet:
        models["ResNet-18, pretrained on ImageNet"] = ResNet18(options.size)
    figure = Figure(figsize=(5 * len(models), 3.8), layout="constrained")
    for place, (name, model) in enumerate(models.items(), start=1):
        report(name, model, splits, figure.add_subplot(1, len(models), place))
    figure.savefig("importance.png", dpi=90)
    print("Wrote importance.png")


if __name__ == "__main__":
    main()
