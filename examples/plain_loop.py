"""Track and shape an MLP's features in a plain PyTorch loop, on scikit-learn's digits.

Run it as it is, or on two processes with `torchrun --nproc-per-node 2 examples/plain_loop.py`.
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import lightning_fk as fk

EPOCHS = 10


def main() -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    train_set = TensorDataset(pixels[:1400].float() / 16, labels[:1400])
    val_set = TensorDataset(pixels[1400:].float() / 16, labels[1400:])
    sampler = DistributedSampler(train_set, ranks, rank)
    train = DataLoader(train_set, 64, sampler=sampler)
    val = DataLoader(val_set, 256, sampler=DistributedSampler(val_set, ranks, rank, shuffle=False))

    model: nn.Module = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 10)
    )
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    writer = SummaryWriter("runs/plain_loop") if rank == 0 else None
    tracker = fk.Tracker(model, writer=writer)
    shaper = fk.Shaper(model, effective_rank=8, writer=writer)

    step = 0
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        model.train()
        for i, batch in enumerate(train):
            with tracker.watch("train", batch, loader=train, batch_idx=i), shaper.watch(batch):
                loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
            optimizer.zero_grad()
            (loss + shaper.loss()).backward()
            optimizer.step()
            step += 1
        tracker.report("train", step)

        model.eval()
        for i, batch in enumerate(val):
            with torch.no_grad(), tracker.watch("val", batch, loader=val, batch_idx=i):
                model(batch[0])
        values = tracker.report("val", step)
        if rank == 0:
            print(
                f"epoch {epoch}: {values['fk_val/num_samples']:.0f} rows, "
                f"effective rank {values['fk_val/effective_rank']:.2f}, "
                f"linear probe {values['fk_val/linear_probe_accuracy']:.1%}"
            )

    shaper.close()
    tracker.close()
    if writer is not None:
        writer.close()
        print("To see the curves: tensorboard --logdir runs")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
