"""Padded tokens, tiny transformers, and a Tracker on two steps of any model."""

import torch
import transformers

import lightning_fk as fk

LENGTHS = torch.tensor([8, 3, 5, 7, 4, 6])
REAL = torch.arange(8) < LENGTHS[:, None]
IDS = torch.randint(3, 12, REAL.shape, generator=torch.Generator().manual_seed(0)) * REAL
UNPADDED = IDS.where(REAL, torch.arange(8) + 1)
LABELS = IDS.masked_fill(~REAL, -100)
SMALL = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def built(name, **options):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    if name.startswith("T5"):
        options = {"d_kv": 4, "d_ff": 8, "decoder_start_token_id": 0, **options}
    else:
        options = {"intermediate_size": 8, **options}
    return kind(kind.config_class(**SMALL | options)).double().eval()


def inputs_of(module):
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()))
    return seen


def outputs_of(module):
    seen = []
    module.register_forward_hook(lambda _, args, output: seen.append(output.detach()))
    return seen


def tracked(model, batch, step, source="train", **options):
    """Two steps, since the first is read from its trace and later ones from hooks."""
    tracker = fk.Tracker(model, **{"layers": (), "alerts": False} | options)
    for _ in range(2):
        with torch.set_grad_enabled(source == "train"), tracker.watch(source, batch):
            loss = step()
            if source == "train":
                loss.backward()
    values = tracker.report(source)
    tracker.close()
    return tracker.latest, values


def twice(rows):
    return torch.cat([rows, rows])
