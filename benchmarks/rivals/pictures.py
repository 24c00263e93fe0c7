"""Fine-tune ResNet-18 on Fashion-MNIST, and draw the pictures of the two pages on these tools."""

import copy
import io

import timm
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch.utils.data import DataLoader, Subset

import lightning_fk as fk
from benchmarks.rivals.data import RESNET_18, as_photographs
from examples.fashion_mnist import DEBIAN_FOLDER, load
from scripts.pages import DOCS

CLASSES = "T-shirt trousers pullover dress coat sandal shirt sneaker bag boot"
STEPS = 20, 150


def prepare(batch: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return as_photographs(batch[0]), batch[1]


def checkpoints() -> dict[str, torch.nn.Module]:
    model = timm.create_model(RESNET_18, pretrained=True, num_classes=10)
    models, optimizer = {"pretrained": copy.deepcopy(model)}, torch.optim.AdamW(model.parameters())
    loader = DataLoader(load(DEBIAN_FOLDER, "train"), 64, shuffle=True)
    for step, (images, labels) in zip(range(1, max(STEPS) + 1), map(prepare, loader), strict=False):
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in STEPS:
            models[f"step {step}"] = copy.deepcopy(model)
    return models


def keep(figure: Figure, name: str) -> None:
    figure.savefig(picture := io.BytesIO())
    few_colours = Image.open(picture).convert("RGB").quantize(256)
    few_colours.save(DOCS / "images" / name, optimize=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    models, test = checkpoints(), Subset(load(DEBIAN_FOLDER, "t10k"), range(2500))
    loader = DataLoader(test, 100)
    print(comparison := fk.compare(models, loader, layers="layer*.*", head=False, prepare=prepare))
    keep(comparison.plot(), "compare.png")
    print(
        found := fk.analysis.suspect_labels(models[f"step {max(STEPS)}"], loader, prepare=prepare)
    )
    keep(found.plot(test, classes=CLASSES.split()), "wrong-labels.png")
