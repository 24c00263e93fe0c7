"""How large each measurement is."""

from typing import NamedTuple

BATCH = 128


class Epoch(NamedTuple):
    train_batches: int
    val_batches: int


class Settings(NamedTuple):
    rows: int = 10_000
    widths: tuple[int, ...] = (512, 2048)
    # Quick comparisons get more repeats, to fill these seconds; each shaping row gets a quarter.
    least_repeats: int = 3
    seconds_per_comparison: float = 20.0
    row_factors: tuple[int, ...] = (10, 100)
    wide_width: int = 8192
    mlp_epoch: Epoch = Epoch(200, 33)
    mlp_pairs: int = 41
    resnet_epoch: Epoch = Epoch(50, 10)
    gpt_epoch: Epoch = Epoch(40, 8)
    shaping_resnet_steps: int = 8
    shaping_steps: int = 25
    cuda_epoch: Epoch = Epoch(100, 10)
    llama_batches: tuple[tuple[int, int], ...] = ((8, 512), (16, 512))  # sequences and tokens
    resnet_batch: tuple[int, int] = (32, 224)  # images and pixels
    unrolled_tokens: tuple[int, ...] = (100, 1000, 10_000)
    outputs: int = 1000
    classes: tuple[int, int] = (10_000, 100_000)
    loaders: tuple[int, int] = (10, 100)


SMALL = Settings(
    rows=300,
    widths=(32, 64),
    least_repeats=1,
    seconds_per_comparison=0.0,
    wide_width=256,
    mlp_epoch=Epoch(3, 1),
    mlp_pairs=2,
    resnet_epoch=Epoch(2, 1),
    gpt_epoch=Epoch(2, 1),
    shaping_resnet_steps=2,
    shaping_steps=2,
    cuda_epoch=Epoch(3, 1),
    llama_batches=((2, 32),),
    resnet_batch=(2, 32),
    unrolled_tokens=(2, 20),
    outputs=20,
    classes=(10, 100),
    loaders=(1, 3),
)
