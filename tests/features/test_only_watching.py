"""The default monitor only watches: whatever a step does, it ends with the very same weights."""

import copy
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.attention import flex_attention
from torch.utils import checkpoint
from torch.utils.data import TensorDataset

import lightning_fk as fk
from tests.support.models import count_hooks, loader, make_trainer

_generator = torch.Generator().manual_seed(0)
DATA = TensorDataset(torch.randn(24, 8, 16, generator=_generator), torch.arange(24) % 4)


class Network(nn.Module):
    """`through(network, tokens)` takes the tokens through `block`."""

    def __init__(self, through):
        super().__init__()
        self.stem, self.head, self.through = nn.Linear(16, 16), nn.Linear(16, 4), through
        layers = nn.Linear(16, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 16)
        self.block, self.bias = nn.Sequential(*layers), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.head(self.through(self, self.stem(x)).mean(dim=1))


class Module(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def plain(net, x):
    return net.block(x)


def selective_checkpointing(net, x):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten._to_copy.default]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, saved)
    return x + checkpoint.checkpoint(net.block, x, use_reentrant=False, context_fn=contexts)


def reentrant_checkpointing(net, x):
    return checkpoint.checkpoint(net.block, x, use_reentrant=True) if x.grad_fn else net.block(x)


def flex_attention_with_a_learned_bias(net, x):
    attend, bias = torch.compile(flex_attention.flex_attention, backend="eager"), net.bias
    heads = net.block(x)[:, None]
    return attend(heads, heads, heads, lambda score, b, h, i, j: score + bias[j])[:, 0]


def condition(net, x):
    return torch.cond(x.sum() > 0, torch.tanh, torch.sin, (net.block(x),))


def vmap(net, x):
    return torch.vmap(net.block[0])(x)


def script_block(module):
    module.net.block = torch.jit.script(module.net.block)


def compile_network(module, backend):
    module.net.compile(backend=backend)


def final_state(through, change, *callbacks, **settings):
    torch.compiler.reset()
    torch.manual_seed(0)
    module = Module(Network(through))
    changed = change(module) if change else None
    module = module if changed is None else changed
    trainer = make_trainer(*callbacks, **settings)
    # TorchScript would optimise a class after a few calls, and so round the second run otherwise.
    with torch.jit.optimized_execution(False):
        trainer.fit(module, loader(DATA, 8, shuffle=True), loader(DATA, 8))
    return [*module.parameters(), torch.get_rng_state()]


newer_torch = pytest.mark.skipif(torch.__version__ < "2.9", reason="It has no backward there.")
STEPS = [
    pytest.param(plain, None, {}, id="plain"),
    pytest.param(selective_checkpointing, None, {"precision": "bf16-mixed"}, id="selective"),
    pytest.param(reentrant_checkpointing, None, {}, id="reentrant"),
    pytest.param(flex_attention_with_a_learned_bias, None, {}, id="flex", marks=newer_torch),
    pytest.param(condition, None, {}, id="cond", marks=newer_torch),
    pytest.param(vmap, None, {}, id="vmap"),
    pytest.param(plain, script_block, {}, id="scripted"),
    pytest.param(plain, partial(compile_network, backend="aot_eager"), {}, id="aot_eager"),
    *(
        pytest.param(plain, change, {}, id=name, marks=pytest.mark.slow)
        for name, change in [
            ("inductor, the network", partial(compile_network, backend="inductor")),
            ("inductor, the module", torch.compile),
        ]
    ),
]


@pytest.mark.parametrize("sanity_steps", [0, 1])
@pytest.mark.parametrize(("through", "change", "settings"), STEPS)
def test_weights_are_bit_identical_and_every_batch_counts(
    through, change, settings, sanity_steps, monkeypatch
):
    # The CPU has no fused backward for flex attention, but it has the plain one.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None, raising=False)
    monitor = fk.FeatureKernelMonitor(figures=False)
    train = partial(final_state, through, change, num_sanity_val_steps=sanity_steps, **settings)
    assert all(torch.equal(*pair) for pair in zip(train(), train(monitor), strict=True))
    assert monitor.history.curve("train", "num_samples")[1].tolist() == [len(DATA)] * 2
    assert monitor.latest["train"].num_features == 16


def carries_nothing(model):
    replaced = [name for module in model.modules() for name in vars(module) if name == "forward"]
    return not count_hooks(model) and not replaced


def test_between_steps_the_model_can_be_scripted_copied_and_exported():
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(8, 4)
    tracker = fk.Tracker(model)
    for _ in range(2):
        with tracker.watch("train", x):
            model(x).sum().backward()
        assert carries_nothing(model)
        copies = torch.jit.script(model), copy.deepcopy(model)
        for other in (*copies, torch.export.export(model, (x,)).module()):
            assert torch.equal(other(x), model(x))
    assert tracker.report("train")["fk_train/num_samples"] == 16


@pytest.mark.parametrize("interrupted_step", [0, 1])
def test_ctrl_c_leaves_nothing_behind(interrupted_step):
    def interrupted(net, x):
        if net.training and trainer.global_step == interrupted_step:
            raise KeyboardInterrupt
        return net.block(x)

    trainer, module = make_trainer(fk.FeatureKernelMonitor()), Module(Network(interrupted))
    with pytest.raises(SystemExit):
        trainer.fit(module, loader(DATA, 8), loader(DATA, 8))
    assert carries_nothing(module)
    assert not torch._C._len_torch_function_stack()


def test_a_layers_output_is_what_its_caller_gets():
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)), torch.randn(8, 4)
    tracker = fk.Tracker(model, False, layers=["0"], metrics=["trace"])
    model[0].register_forward_hook(lambda module, args, output: 3 * output)
    with tracker.watch("val", x):
        model(x)
    truth = model[0](x).square().sum(dim=1).mean().item()
    assert tracker.report("val")["fk_val/0/trace"] == pytest.approx(truth)


@pytest.mark.parametrize("layers", [None, ["net.block.forward"]], ids=["default", "a method"])
def test_a_compiled_module_is_not_compiled_again_for_each_batch(layers):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class WithForward(Module):
        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

    graphs = []
    torch.compiler.reset()
    module = torch.compile(WithForward(Network(plain)), backend=backend, fullgraph=True)
    trainer = make_trainer(fk.FeatureKernelMonitor(layers=layers), limit_val_batches=0)
    trainer.fit(module, loader(DATA, 2))
    assert len(graphs) == 1


def test_a_batch_that_is_none_is_skipped():
    batches = [None, DATA[:8], None, DATA[8:]]
    trainer = make_trainer(fk.FeatureKernelMonitor(), limit_val_batches=0, max_epochs=1)
    trainer.fit(Module(Network(plain)), loader(batches, None, collate_fn=lambda batch: batch))
    logged = trainer.callback_metrics
    assert (logged["fk_train/num_samples"], logged["fk_train/partial"]) == (len(DATA), 0)
