"""Features of public data under pretrained networks. Each set is computed once and then cached."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from examples.fashion_mnist import DEBIAN_FOLDER, load

RESNET_18, RESNET_50 = "resnet18.a1_in1k", "resnet50.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = "art computers drugs education food law love politics science sports startrek work"


class Features(NamedTuple):
    layers: dict[str, Tensor]  # (n, d) for each, in the order in which they run
    labels: Tensor

    @property
    def last(self) -> Tensor:
        return list(self.layers.values())[-1]


def cached(compute: Callable[..., Features]) -> Callable[..., Features]:
    @wraps(compute)
    def from_folder(folder: Path, *arguments: str) -> Features:
        path = folder / f"{'-'.join([compute.__name__, *arguments])}.pt"
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with torch.no_grad():
                torch.save(tuple(compute(*arguments)), path)
        return Features(*torch.load(path))

    return from_folder


def as_photographs(images: Tensor) -> Tensor:
    """Fashion-MNIST's (n, 1, 28, 28) as the (n, 3, 64, 64) that an ImageNet network can take."""
    images = (images - images.amin()) / (images.amax() - images.amin())
    return (nn.functional.interpolate(images, 64, mode="bilinear").expand(-1, 3, -1, -1) - 0.45) * 4


@cached
def clothes(network: str) -> Features:
    """Each residual block's mean map on the 10,000 test images of Xiao et al. 2017."""
    import timm

    model, parts = timm.create_model(network, pretrained=True).eval(), {}
    for name, module in model.named_modules():
        if name.startswith("layer") and name.count(".") == 1:
            kept = parts[name] = []
            module.register_forward_hook(lambda _, __, x, kept=kept: kept.append(x.mean((2, 3))))
    images, labels = load(DEBIAN_FOLDER, "t10k").tensors
    for batch in images.split(100):
        model(as_photographs(batch))
    return Features({name: torch.cat(kept) for name, kept in parts.items()}, labels)


def fortunes() -> tuple[list[str], Tensor]:
    """The sayings of twelve files of BSD's `fortune`, in a fixed random order, and their topics."""
    sayings = [
        (" ".join(text.split()), label)
        for label, topic in enumerate(TOPICS.split())
        for text in (FORTUNES / topic).read_text(encoding="utf-8").split("\n%\n")
        if text.strip()
    ]
    order = torch.randperm(len(sayings), generator=torch.Generator().manual_seed(0))
    texts, labels = zip(*(sayings[index] for index in order), strict=True)
    return list(texts), torch.tensor(labels)


@cached
def sayings() -> Features:
    """MiniLM's mean over the first 64 tokens of each of the `fortunes`."""
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    (texts, labels), means = fortunes(), []
    for start in range(0, len(texts), 32):
        batch = tokenizer(
            texts[start : start + 32],
            padding=True,
            truncation=True,
            max_length=64,
            return_tensors="pt",
        )
        mask = batch["attention_mask"][..., None]
        means.append((model(**batch).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1))
    return Features({"mean": torch.cat(means)}, labels)
