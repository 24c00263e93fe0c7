"""Small models of the shapes that mislead a guess. Each notes its true features as it runs."""

import copy
from collections import defaultdict
from itertools import pairwise

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.functional import linear, mse_loss, normalize

from tests.support.handwritten import penalty
from tests.support.models import loader

_generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(24, 8, generator=_generator, dtype=torch.float64)
BATCHES = list(INPUTS.split(6))


def batches(each=BATCHES):
    return loader(each, None, collate_fn=lambda batch: batch)


def mlp(*widths):
    layers = [nn.Linear(a, b) for a, b in pairwise(widths)]
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.Tanh())][:-1])


class Specimen(pl.LightningModule):
    """`watched` is the module of the main curves."""

    watched = "head"
    has_norms = True

    def __init__(self, trace_weight=0):
        super().__init__()
        torch.manual_seed(1)
        self.build()
        self.double()
        self.trace_weight, self.seen, self.of_this_step = trace_weight, defaultdict(list), []

    def note(self, features, layer="", rows=None):
        rows = (features if rows is None else rows).flatten(end_dim=-2)
        self.seen[self.training, layer].append(rows.detach().clone())
        self.of_this_step += [] if layer else [rows]
        return features

    def through(self, network, x):
        """Runs an MLP, whose last layer is the head."""
        return network[-1](self.note(network[:-1](x)))

    def loss(self, x):
        return self(x).sin().mean()

    def training_step(self, batch, batch_idx=0):
        self.of_this_step = []
        loss, rows = self.loss(batch), torch.cat(self.of_this_step)
        self.of_this_step = []
        return loss + self.trace_weight * penalty("trace", rows) if self.trace_weight else loss

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1)

    def weights(self):
        head = self.get_submodule(self.watched)
        return {"weight": head.weight.flatten(1), "bias": head.bias}


class TargetNetwork(Specimen):
    watched = "net.2"

    def build(self):
        self.net, self.target_net = mlp(8, 5, 2), mlp(8, 5, 2)

    def loss(self, x):
        with torch.no_grad():
            target = self.target_net(x.flip(1))
        return mse_loss(self.through(self.net, x), target)


class LargerFrozenTeacher(Specimen):
    watched = "small.2"

    def build(self):
        self.small, self.large = mlp(8, 5, 2), mlp(8, 20, 20, 2).requires_grad_(False)

    def loss(self, x):
        return mse_loss(self.through(self.small, x), self.large(x))


class Skip(Specimen):
    watched = "net.2"

    def build(self):
        self.net, self.skip = mlp(8, 5, 2), nn.Linear(8, 2)

    def forward(self, x):
        return self.through(self.net, x) + self.skip(x)


class Spares(Specimen):
    """One layer runs and is discarded, and one never runs."""

    def build(self):
        self.body, self.head = mlp(8, 5), nn.Linear(5, 2)
        self.discarded, self.idle = mlp(5, 9, 2), nn.Linear(2, 2)

    def forward(self, x):
        features = self.note(self.body(x).tanh())
        self.discarded(features)
        return self.head(features)


class DefinedFirst(Specimen):
    def build(self):
        self.head, self.body = nn.Linear(5, 2), mlp(8, 6, 5)

    def forward(self, x):
        return self.head(input=self.note(self.body(x).relu()))


class TwoTasks(Specimen):
    watched = "deep.2"

    def build(self):
        self.body, self.deep, self.shallow = mlp(8, 4), mlp(4, 5, 2), nn.Linear(4, 2)

    def forward(self, x):
        features = self.note(self.body(x), "body").tanh()
        return self.through(self.deep, features).cos() + self.shallow(features)


class FrozenHead(Specimen):
    def build(self):
        self.body, self.head = mlp(8, 5), nn.Linear(5, 2).requires_grad_(False)

    def forward(self, x):
        return self.head(self.note(self.body(x).tanh()))


class PerceptualLoss(Specimen):
    watched = "net.2"

    def build(self):
        self.net, self.judge = mlp(8, 5, 8), mlp(8, 20, 4).requires_grad_(False)

    def loss(self, x):
        return mse_loss(self.judge(self.through(self.net, x)), self.judge(x))


class FrozenJudge(PerceptualLoss):
    """Its judge never sees the data."""

    def loss(self, x):
        return self.judge(self.through(self.net, x)).sin().mean()


class Distilling(Specimen):
    """Only the optimiser, and its name, say that the teacher does not learn."""

    watched = "student.2"

    def build(self):
        self.student, self.teacher = mlp(8, 5, 2), mlp(8, 20, 20, 2)

    def loss(self, x):
        return mse_loss(self.through(self.student, x), self.teacher(x))


class ScaledLogits(Specimen):
    def build(self):
        self.body, self.head = mlp(8, 5), nn.Linear(5, 2)

    def forward(self, x):
        features = self.note(self.body(x).tanh())
        return self.head(features) / features.norm(dim=1, keepdim=True)


class HeadlessDenseNet(Specimen):
    watched, has_norms = "<model>", False

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.more = nn.Conv2d(2, 3, 1), nn.Conv2d(3, 2, 1)
            self.norm = nn.GroupNorm(1, 5)

        def forward(self, x):
            maps = self.stem(x.view(-1, 2, 2, 2))
            return self.norm(torch.cat([maps, self.more(maps.tanh())], dim=1)).tanh().mean((2, 3))

    def build(self):
        self.net = self.Net()

    def forward(self, x):
        return self.note(self.net(x))


class SharedTwice(Specimen):
    """The very same tensor passes the head twice."""

    def build(self):
        self.body = mlp(8, 5)
        self.head = self.alias = nn.Linear(5, 2)

    def forward(self, x):
        features = self.note(self.body(x).tanh())
        return self.head(features) + self.alias(features).flip(1)


class UNet(Specimen):
    has_norms = False

    def build(self):
        self.down = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Tanh())
        self.up, self.head = nn.Conv2d(5, 6, 3, padding=1), nn.Conv2d(6, 2, 3, padding=1)

    def forward(self, x):
        image = x.view(-1, 2, 2, 2)
        maps = self.up(torch.cat([self.down(image), image], dim=1)).tanh()
        return self.head(self.note(maps, rows=maps.movedim(1, -1)))


class OwnLinear(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(width, outputs))
        self.offset = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return 2 * x @ self.matrix + self.offset


class OwnHead(Specimen):
    def build(self):
        self.body, self.head = mlp(8, 5), OwnLinear(5, 2)

    def forward(self, x):
        return self.head(self.note(self.body(x).tanh()))

    def weights(self):
        return {"weight": 2 * self.head.matrix.T, "bias": self.head.offset}


class Prototypes(Specimen):
    """The last weights are a bare parameter, and two views meet only there."""

    watched, has_norms = "body", False

    def build(self):
        self.body, self.prototypes = mlp(8, 6, 5), nn.Parameter(torch.randn(3, 5))

    def forward(self, x):
        views = [self.note(self.body(view)) for view in (x, -x.flip(1))]
        return linear(torch.cat(views), self.prototypes)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = mlp(width, 7, width)

    def forward(self, x):
        return x + self.mlp(x)


class Encoder(nn.Module):
    """Like BERT, it also returns a pooler's output."""

    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Linear(4, 5), nn.ModuleList([Block(5), Block(5)])
        self.pooler = nn.Linear(5, 5)

    def encode(self, x):
        tokens = self.embed(x.view(-1, 2, 4))
        for block in self.blocks:
            tokens = block(tokens)
        return tokens

    def forward(self, x):
        tokens = self.encode(x)
        return {"tokens": tokens, "pooled": self.pooler(tokens[:, 0])}


class Embedder(Specimen):
    watched, has_norms = "encoder", False

    def build(self):
        self.encoder = Encoder()

    def loss(self, x):
        embeddings = normalize(self.note(self.encoder(x)["tokens"]).mean(dim=1))
        return (embeddings @ embeddings.T).square().mean()


class Siamese(Specimen):
    watched = "projector.2"

    def build(self):
        convolutions = nn.Conv2d(2, 6, 1), nn.Tanh(), nn.Conv2d(6, 7, 1), nn.Tanh()
        self.trunk = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), *convolutions)
        self.projector = mlp(7, 5, 3)
        self.trunk_momentum = copy.deepcopy(self.trunk).requires_grad_(False)

    def loss(self, x):
        features = [
            self.note(self.trunk(view).mean(dim=(2, 3)), "trunk") for view in (x, x.flip(1))
        ]
        target = self.trunk_momentum(x).mean(dim=(2, 3))[:, :3]
        return sum(mse_loss(self.through(self.projector, part), target) for part in features)


class Autoencoder(Specimen):
    """Like a masked autoencoder, it calls a method of its backbone, and never its `forward`."""

    watched = "decoder.2"

    def build(self):
        self.decoder, self.encoder = mlp(5, 3, 4), Encoder()

    def loss(self, x):
        tokens = self.note(self.encoder.encode(x), "encoder")
        return mse_loss(self.through(self.decoder, tokens), x.view(-1, 2, 4))


class Forecaster(Specimen):
    """Its one channel comes back in a shape that a pooled map could have."""

    watched = "net.head"

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Conv1d(2, 5, 1), nn.Conv1d(5, 1, 2)

        def forward(self, x, note):
            features = self.body(x.view(-1, 2, 4)).tanh()
            return self.head(note(features, rows=features.mT)).view(-1, 3, 1, 1)

    has_norms = False

    def build(self):
        self.net = self.Network()

    def forward(self, x):
        return self.net(x, self.note)


ZOO = [
    *(TargetNetwork, LargerFrozenTeacher, Skip, Spares, DefinedFirst, TwoTasks, FrozenHead),
    *(PerceptualLoss, SharedTwice, UNet, OwnHead, Prototypes, Embedder, Siamese, Autoencoder),
    *(FrozenJudge, Distilling, ScaledLogits, HeadlessDenseNet, Forecaster),
]


def assert_kernel_of(kernel, rows):
    rows = torch.cat(rows) if isinstance(rows, list) else rows
    rows = rows.detach().double()
    assert (kernel.num_samples, kernel.num_features) == rows.shape
    expected = torch.linalg.eigvalsh(rows.T @ rows / len(rows)).flip(0)
    torch.testing.assert_close(kernel.eigenvalues, expected, rtol=1e-9, atol=1e-12)
