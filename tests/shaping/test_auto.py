"""For a penalty, `layers="auto"` picks the hidden layers that feed an activation."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import lightning_fk as fk
from tests.support.handwritten import assert_same_weights
from tests.support.loops import shaped
from tests.support.models import TRAIN, Net, count_hooks, loader, make_trainer, trained

SIZES = {"vocab_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 8}
TOKENS = torch.arange(1, 13).view(2, 6)


def found_in(model, inputs):
    shaper = fk.Shaper(model, "trace", layers="auto")
    for _ in range(2):
        with shaper.watch():
            output = model(inputs)
            loss = getattr(output, "logits", output).sin().sum()
        (loss + shaper.loss()).backward()
    shaper.close()
    assert count_hooks(model) == 0
    return list(shaper.state_dict()["modules"])


class Functional(nn.Module):
    """Its layers are defined in another order than they run in, and one never runs."""

    def __init__(self):
        super().__init__()
        self.out, self.spare, self.b, self.linear, self.a = (nn.Linear(4, 4) for _ in range(5))

    def forward(self, x):
        return self.out(F.gelu(self.b(self.linear(self.a(x).relu_())))).sigmoid()


def test_activations_that_are_functions():
    assert found_in(Functional(), torch.randn(5, 4)) == ["b", "a"]


def test_a_norm_counts_if_it_comes_before_the_activation():
    before = nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    after = nn.Flatten(), nn.Linear(16, 4), nn.PReLU(), nn.LayerNorm(4)
    model = nn.Sequential(*before, *after, nn.Linear(4, 2))
    assert found_in(model, torch.randn(5, 1, 2, 2)) == ["1", "4"]


def test_torchs_transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(8, 3))
    assert found_in(model, torch.randn(2, 6, 8)) == ["0.layers.0.linear1", "0.layers.1.linear1"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gpt2", "transformer.h.{}.mlp.c_fc"),
        ("llama", "model.layers.{}.mlp.gate_proj"),
        ("opt", "model.decoder.layers.{}.fc1"),
    ],
)
def test_language_models_of_transformers(kind, name):
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert found_in(model, TOKENS) == [name.format(0), name.format(1)]


@pytest.mark.parametrize("route", ["lightning", "compiled", "loop"])
def test_it_trains_as_with_the_names_from_the_first_step(route):
    def run(layers, weight=0.5):
        arguments = {"penalty": "isotropy", "weight": weight, "layers": layers}
        if route == "loop":
            return shaped(model := Net(), fk.Shaper(model, **arguments))
        torch.compiler.reset()
        is_compiled = route == "compiled" and layers == "auto"
        model = torch.compile(Net(), backend="aot_eager") if is_compiled else Net()
        trainer = make_trainer(fk.SpectralRegularizer(**arguments), limit_val_batches=0)
        trainer.fit(model, loader(TRAIN, 6, drop_last=True))
        return model

    assert_same_weights(run("auto"), run(["body.0", "body.2"]), unlike=run("body", 0))


def test_a_model_with_no_activation_is_refused():
    model = Net()
    model.body = nn.Linear(4, 5).double()
    with pytest.raises(ValueError, match=r"found no hidden layer.*Name modules"):
        trained(model, fk.SpectralRegularizer(layers="auto"))
