"""Images and text that need no download. A run takes the first rows of a training set."""

import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks.curves import data as curves
from examples.fashion_mnist import DEBIAN_FOLDER, load

LIBRARY = Path(sysconfig.get_path("stdlib"))
MANUAL = "manual"  # Python's reference manual. Any other source is a pattern of files in LIBRARY.
MINILM, DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SOURCES = {
    MINILM: (MANUAL, "_pydecimal.py", "argparse.py", "tarfile.py"),
    DISTILGPT2: ("email/*.py", "asyncio/*.py", "datetime.py", "encodings/cp*.py"),
}


class Rows(NamedTuple):
    inputs: Tensor
    labels: Tensor

    def take(self, which: slice | Tensor) -> "Rows":
        return Rows(self.inputs[which], self.labels[which])


class Data(NamedTuple):
    train: Rows
    val: Rows

    @classmethod
    def of(cls, inputs: Tensor, labels: Tensor, val: int) -> "Data":
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        return cls(*(Rows(inputs[part], labels[part]) for part in (order[val:], order[:val])))


@cache
def fashion_mnist(side: int, start: int, val: int = 1000) -> Data:
    """30,000 images from `start` on, standardised and pooled to that side."""
    images, labels = (part[start : start + 30_000] for part in load(DEBIAN_FOLDER, "train").tensors)
    images = torch.nn.functional.adaptive_avg_pool2d(images, side)
    return Data.of((images - images.mean()) / images.std(), labels, val)


@cache
def digits() -> Data:
    images, labels = map(torch.cat, zip(*curves.digits(), strict=True))
    return Data.of(images[:, None], labels, 500)


@cache
def characters(source: str, length: int, shifted: bool) -> Data:
    """Windows of ASCII text. A model from transformers shifts the labels itself."""
    codes = torch.tensor(list(_read(source)[:600_000].encode("ascii", "ignore")))
    windows = codes.unfold(0, length + 1, length + 1)
    return Data.of(windows[:, :-1], windows[:, 1:] if shifted else windows[:, :-1], 200)


@cache
def passages(model: str) -> tuple[Data, Tensor]:
    """Passages of 12 to 20 tokens, padded with 0 and labelled by their source, and a vocabulary.

    The passages index that vocabulary, which holds the model's ids of only the tokens that occur.
    """
    tokenizer, found = AutoTokenizer.from_pretrained(model), []
    for source in SOURCES[model]:
        ids = torch.tensor(tokenizer(_read(source)[:80_000], verbose=False)["input_ids"])
        found.append(ids.unfold(0, 20, 20)[:500].clone())
        found[-1][:, 0] = ids[0] if tokenizer.cls_token else found[-1][:, 0]
    labels = torch.cat([torch.full((len(part),), i) for i, part in enumerate(found)])
    is_kept = torch.arange(20) < 12 + torch.arange(len(labels))[:, None] % 9
    vocabulary, inputs = (torch.cat(found) * is_kept).unique(return_inverse=True)
    return Data.of(inputs, labels, 300), vocabulary


def points(axes: int) -> Data:
    """Starting points for an agent, which have no labels."""
    return Data.of(2 * torch.rand(5000, axes) - 1, torch.zeros(5000), 500)


def augment(images: Tensor, erased: float = 0.3) -> Tensor:
    """Moves each image, changes its contrast, erases pixels and adds noise."""
    n, side = len(images), images.shape[-1]
    rows, columns = (torch.arange(side) + torch.randint(-1, 2, (2, n, 1))).clamp(0, side - 1)
    moved = images[torch.arange(n)[:, None, None], 0, rows[:, :, None], columns[:, None]][:, None]
    moved = moved * (0.6 + 0.8 * torch.rand(n, 1, 1, 1)) * (torch.rand_like(moved) > erased)
    return moved + 0.3 * torch.randn_like(moved)


def _read(source: str) -> str:
    if source == MANUAL:
        texts = list(dict.fromkeys(topics.values()))
    else:
        texts = [path.read_text("utf-8") for path in sorted(LIBRARY.glob(source))]
    return " ".join(" ".join(texts).split())
