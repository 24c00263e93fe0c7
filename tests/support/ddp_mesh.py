"""What each of four ranks does for tracking/test_mesh.py. Most scenarios run on a 2×2 mesh."""

import copy
from contextlib import closing
from unittest import mock

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DistributedSampler

import lightning_fk as fk
from lightning_fk._stats import blas, triangle
from tests.support.ddp_scenarios import run_on_this_rank
from tests.support.ddp_settings import floats
from tests.support.ddp_shaping import share
from tests.support.models import PROBE, TRAIN, VAL, Net, ddp_trainer, loader, make_trainer

PLANS = {
    "columns of the head": lambda: {
        "body.0": ColwiseParallel(),
        "body.2": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    },
    "rows of the head": lambda: {"body.2": ColwiseParallel(), "head": RowwiseParallel()},
}


class Even(Net):
    """Its widths can be halved. With no `plan`, it is the model of one process."""

    def __init__(self, plan=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6), nn.Tanh()).double()
        self.head, self.plan = nn.Linear(6, 4).double(), plan

    def configure_model(self):
        if self.plan:
            parallelize_module(self, self.device_mesh["tensor_parallel"], PLANS[self.plan]())
            for module in (self.body[0], self.body, self.head):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5, foreach=False)


class Llama(pl.LightningModule):
    """transformers' own, tiny and in float64, with the usual plan for it."""

    def __init__(self, is_parallel):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=40, num_hidden_layers=2, initializer_range=0.5, **sizes)
        self.network, self.is_parallel = LlamaForCausalLM(config).double(), is_parallel

    def configure_model(self):
        if not self.is_parallel:
            return
        plan = {"lm_head": ColwiseParallel(output_layouts=Replicate())}
        for name, _ in self.network.named_modules():
            if name.endswith("_proj"):
                is_last = name.endswith(("o_proj", "down_proj"))
                plan[name] = RowwiseParallel() if is_last else ColwiseParallel()
        parallelize_module(self.network, self.device_mesh["tensor_parallel"], plan)
        for module in (*self.network.model.layers, self.network):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def forward(self, input_ids, attention_mask):
        return self.network(input_ids, attention_mask, use_cache=False).logits

    def training_step(self, batch):
        logits = self(**batch)[:, :-1].flatten(0, 1)
        return nn.functional.cross_entropy(logits, batch["input_ids"][:, 1:].flatten())

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, foreach=False)


def sentences(seed, rank=0, ranks=1):
    ids = torch.randint(40, (2, 4, 6), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(6) < torch.tensor([[6], [4], [5], [3]])).long()
    batches = [{"input_ids": x[rank::ranks], "attention_mask": mask[rank::ranks]} for x in ids]
    return loader(batches, None)


def trainer_on(ranks, *callbacks, **settings):
    """On the mesh, or for one process."""
    if ranks == 1:
        return make_trainer(*callbacks, **settings)
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
    return ddp_trainer(*callbacks, strategy=strategy, use_distributed_sampler=False, **settings)


def fitted(model, rank, ranks, *callbacks, loaders=None):
    part = rank // 2, min(ranks, 2)
    sampler = DistributedSampler(VAL, part[1], part[0], shuffle=False)
    trainer = trainer_on(ranks, *callbacks)
    trainer.fit(model, *loaders or (loader(share(*part), None), loader(VAL, sampler=sampler)))
    for module in model.modules():
        getattr(module, "reshard", int)()
    whole = (getattr(p, "full_tensor", p.detach)().detach().flatten() for p in model.parameters())
    return {"weights": torch.cat(list(whole)), "logged": floats(trainer)}


def watched_and_shaped(plan):
    def run(rank, ranks):
        callbacks = (
            fk.FeatureKernelMonitor(layers=["body.0", "body.2"], probe=loader(PROBE), drift=True),
            fk.FeatureKernelMonitor(name="default", probe=loader(PROBE, 3)),
            fk.SpectralRegularizer("capacity", 0.3, warmup=0),
            fk.SpectralRegularizer("isotropy", layers="body.2"),
            fk.SpectralRegularizer("trace", layers="body.2", transform=lambda x: 2 * x),
            fk.SpectrumController(effective_rank=4),
        )
        return fitted(Even(plan if ranks > 1 else None), rank, ranks, *callbacks)

    run.__name__ = plan
    return run


def llama(rank, ranks):
    monitor = fk.FeatureKernelMonitor(layers="auto", probe=sentences(2), drift=True)
    loaders = [sentences(seed, rank // 2, min(ranks, 2)) for seed in (0, 1)]
    penalty = fk.SpectralRegularizer("rademacher")
    return fitted(Llama(ranks > 1), rank, ranks, monitor, penalty, loaders=loaders)


def half_of_a_layer(rank, ranks):
    monitor = fk.FeatureKernelMonitor(layers="body.1")
    fitted(Even("columns of the head"), rank, ranks, monitor)


def fault_on_one_peer(rank, ranks):
    """In the second epoch. Rank 3 pools with rank 1, and shares its rows with rank 2."""
    model, add = Even("columns of the head"), triangle.plus_products

    def faulty(*arguments):
        if rank == 3 and model.current_epoch == 1:
            raise MemoryError("planted")
        return add(*arguments)

    with mock.patch.object(triangle, "plus_products", faulty):
        return fitted(model, rank, ranks, fk.FeatureKernelMonitor(probe=loader(PROBE)))


def plain_loop(rank, ranks):
    """The head gets its rows split between the peers, as under sequence parallelism."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model, inputs = Even(), TRAIN.tensors[0][:16]
    plan = {
        "body.0": ColwiseParallel(),
        "body.2": RowwiseParallel(output_layouts=Shard(0)),
        "head": ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate()),
    }
    parallelize_module(model, mesh["tensor"], plan)
    try:
        refusal = fk.Tracker(model)
    except ValueError as error:
        refusal = str(error)
    with closing(fk.Tracker(model, process_group=mesh["data"].get_group())) as tracker:
        with tracker.watch("val"), torch.no_grad():
            model(inputs[rank // 2 :: 2])
        return {"refusal": refusal, "logged": tracker.report("val", step=0)}


def eight_layers(rank, ranks):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))).double()
    metrics = ["rankme", {"second": lambda kernel: kernel.eigenvalues[1]}]
    with closing(fk.Tracker(model, head=False, layers="*", metrics=metrics)) as tracker:
        with tracker.watch("val"), torch.no_grad():
            model(TRAIN.tensors[0][rank::ranks])
        with mock.patch.object(blas, "eigvalsh", wraps=blas.eigvalsh) as solver:
            logged = tracker.report("val", step=0)
            latest = {name: kernel.eigenvalues for name, kernel in tracker.latest.items()}
        copied = copy.deepcopy(tracker.latest["val/7"]).eigenvalues
    return {"logged": logged, "latest": latest, "copied": copied, "solved": solver.call_count}


LIKE_ONE_PROCESS = [*map(watched_and_shaped, PLANS), llama]

if __name__ == "__main__":
    run_on_this_rank(
        [*LIKE_ONE_PROCESS, half_of_a_layer, fault_on_one_peer, plain_loop, eight_layers]
    )
