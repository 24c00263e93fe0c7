"""Training loops in plain PyTorch, as a user would write them around a Tracker or a Shaper."""

from contextlib import ExitStack

import torch
from torch.nn.functional import cross_entropy

from tests.support.models import TRAIN, VAL, loader


def sgd(model):
    """The optimiser of `Net`."""
    return torch.optim.SGD(model.parameters(), lr=getattr(model, "lr", 0.1), momentum=0.5)


def tracked(model, tracker, train=None, val=None, *, epochs=2, has_probe=False, optimizer=None):
    """Train and validate, and return the last value under each name."""
    train, val = train or loader(TRAIN), val or loader(VAL)
    optimizer, values = optimizer or sgd(model), {}
    for epoch in range(epochs):
        model.train()
        for i, batch in enumerate(train):
            with tracker.watch("train", batch, loader=train, batch_idx=i):
                loss = cross_entropy(model(batch[0]), batch[1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        values |= tracker.report("train", epoch)
        model.eval()
        for i, batch in enumerate(val):
            with torch.no_grad(), tracker.watch("val", batch, loader=val, batch_idx=i):
                model(batch[0])
        values |= tracker.report("val", epoch)
        if has_probe:
            values |= tracker.report("probe", epoch)
    return values


def task_loss(model, batch):
    return cross_entropy(model(batch[0].to(next(model.parameters()).dtype)), batch[1])


def shaped(
    model,
    *shapers,
    batches=None,
    loss_of=task_loss,
    epochs=2,
    accumulate=1,
    scaler=None,
    half=False,
):
    """Train with the terms of `shapers` added to the loss, and return the model."""
    batches, optimizer, step = list(batches or loader(TRAIN, 8)), sgd(model), 0
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(epochs):
        for i, batch in enumerate(batches, start=1):
            with ExitStack() as stack:
                stack.enter_context(torch.autocast("cpu", torch.float16, enabled=half))
                is_last = i % accumulate == 0 or i == len(batches)
                if not is_last and hasattr(model, "no_sync"):
                    stack.enter_context(model.no_sync())
                for shaper in shapers:
                    stack.enter_context(shaper.watch(batch))
                loss = loss_of(model, batch)
            loss = sum((shaper.loss(step) for shaper in shapers), loss)
            scaler.scale(loss / accumulate).backward()
            if is_last:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                step += 1
    return model
