"""Shared, complex and dense models, and copies: each is right, or its remedy works."""

import copy

import pytest
import torch
from torch import nn

import lightning_fk as fk
from tests.support.language import inputs_of, outputs_of, tracked, twice
from tests.support.models import Net, fit
from tests.support.zoo import INPUTS, assert_kernel_of, mlp


def run(model, inputs=INPUTS, **options):
    return tracked(model, inputs, lambda: model(inputs).abs().sum(), **options)[0]


def test_an_activation_that_two_layers_share():
    relu = nn.ReLU()
    model = nn.Sequential(nn.Linear(8, 6), relu, nn.Linear(6, 6), relu, nn.Linear(6, 2)).double()
    with pytest.warns(UserWarning, match="'1' is not watched.*several depths.*`transform=`"):
        assert list(run(model, layers=["1"])) == ["train"]
    kernels = run(model, layers=["0", "2"], transform=torch.relu)
    assert_kernel_of(kernels["train/0"], twice(model[0](INPUTS).relu()))


def test_a_block_that_feeds_itself_has_the_rows_of_all_its_calls():
    block = mlp(8, 8, 8)
    kernels = run(nn.Sequential(block, block, nn.Linear(8, 2)).double(), layers=["0"])
    assert_kernel_of(kernels["train/0"], twice(torch.cat([block(INPUTS), block(block(INPUTS))])))


def test_a_narrow_backbone_under_a_wide_projector():
    model = nn.Sequential(mlp(8, 64, 64, 4), mlp(4, 24, 2)).double()
    assert_kernel_of(run(model, layers=None)["train/0"], twice(model[0](INPUTS)))


def test_a_column_of_categories_is_no_sequence():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(3, 8, padding_idx=0), "net": mlp(8, 4, 2)}
    ).double()
    batch = INPUTS, torch.arange(24)[:, None] % 3, torch.arange(24) % 2
    kernels, values = tracked(
        model, batch, lambda: model.net(INPUTS + model.embed(batch[1])[:, 0]).sum()
    )
    assert kernels["train"].num_samples == 2 * len(INPUTS)
    assert "fk_train/alignment" in values


def test_a_recurrent_cell_and_a_layer_for_two_views_are_not_shared():
    model = nn.ModuleDict({"a": mlp(8, 4, 4), "cell": nn.GRUCell(4, 4), "head": nn.Linear(4, 2)})
    model.double()

    def step():
        return model.head(model.cell(model.a(-INPUTS), model.cell(model.a(INPUTS)))).sum()

    kernels, _ = tracked(model, INPUTS, step, layers=["a.1", "cell"])
    assert [kernels[f"train/{x}"].num_samples for x in ("a.1", "cell")] == [4 * len(INPUTS)] * 2


def test_complex_features_have_the_real_part_of_their_kernel():
    model = nn.Sequential(*(nn.Linear(*x, dtype=torch.cdouble) for x in [(8, 3), (3, 2)]))
    inputs, seen = torch.complex(INPUTS, INPUTS.flip(0)), inputs_of(model[1])
    with pytest.warns(UserWarning, match="complex weights"):
        kernel = run(model, inputs)["train"]
    gram = (seen[-1] @ seen[-1].mH).real / len(inputs)
    torch.testing.assert_close(kernel.eigenvalues, torch.linalg.eigvalsh(gram).flip(0)[:6])


def test_a_loss_on_an_input_gradient():
    def step():
        inputs = INPUTS.clone().requires_grad_()
        (forces,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return forces.square().sum()

    model = mlp(8, 6, 1).double()
    kernels, values = tracked(model, INPUTS, step)
    assert_kernel_of(kernels["train"], twice(model[:-1](INPUTS)))
    assert values["fk_train/rkhs_norm"] > 0


class Unit(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def test_a_segmenter_that_ends_in_a_residual_unit():
    up = nn.Sequential(nn.ConvTranspose2d(6, 3, 2, 2), nn.InstanceNorm2d(3))
    model = nn.Sequential(nn.Conv2d(1, 6, 3, 2, 1), up, Unit(nn.Conv2d(3, 3, 3, padding=1)))
    seen = inputs_of(up.double())
    kernels = run(model.double(), INPUTS.view(3, 1, 8, 8))
    assert_kernel_of(kernels["train"], twice(seen[-1].movedim(1, -1).flatten(0, 2)))


def test_maps_with_an_axis_of_frames():
    class EachFrame(nn.Sequential):
        def forward(self, x):
            return super().forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])

    model = nn.Sequential(EachFrame(nn.Conv2d(1, 5, 1), nn.Tanh()), nn.Flatten(), nn.Linear(120, 2))
    seen = outputs_of(model[0])
    kernels = run(model.double(), INPUTS.view(8, 6, 1, 2, 2), layers=["0"])
    assert_kernel_of(kernels["train/0"], twice(seen[-1].mean(dim=(3, 4)).flatten(0, 1)))


def test_an_actors_action_is_no_backbone():
    model = nn.ModuleDict({"actor": mlp(8, 24, 20, 2), "critic": mlp(10, 24, 20, 1)}).double()

    def step():
        return model.critic(torch.cat([INPUTS, model.actor(INPUTS)], dim=1)).sum()

    assert list(tracked(model, INPUTS, step, layers=None)[0]) == ["train"]


def test_a_block_that_has_two_names_is_watched_once():
    net = nn.Sequential(mlp(8, 8, 8), mlp(8, 8, 8), nn.Linear(8, 2))
    model = nn.ModuleDict({"net": net, "loss": nn.ModuleDict({"model": net})}).double()
    kernels, _ = tracked(model, INPUTS, lambda: net(INPUTS).sum(), layers="auto")
    assert set(kernels) == {"train", "train/net.0", "train/net.1"}


def test_blocks_that_are_called_by_forward(caplog):
    def step():
        return model[2](model[1].forward(model[0].forward(INPUTS))).sum()

    model = nn.Sequential(mlp(8, 8, 8), mlp(8, 8, 8), nn.Linear(8, 2)).double()
    tracked(model, INPUTS, step, layers="auto")
    assert "`layers=['1.forward']`" in caplog.text
    kernels, _ = tracked(model, INPUTS, step, layers=["1.forward"])
    assert_kernel_of(kernels["train/1.forward"], twice(model[:2](INPUTS)))


def test_validation_that_runs_a_copy_of_the_model():
    class Averaged(Net):
        def __init__(self):
            super().__init__()
            self.ema = copy.deepcopy(nn.ModuleDict({"body": self.body, "head": self.head}))

        def validation_step(self, batch, batch_idx):
            self.ema.head(self.ema.body(batch[0]))

    with pytest.warns(UserWarning, match="'ema.head' did run, and may be a copy.*second monitor"):
        fit(Averaged(), own := fk.FeatureKernelMonitor())
    assert list(own.latest) == ["train"]
    second, seen = (
        fk.FeatureKernelMonitor("ema.head", name="ema"),
        inputs_of((model := Averaged()).ema.head),
    )
    with pytest.warns(UserWarning, match="run"):
        fit(model, fk.FeatureKernelMonitor(), second, max_epochs=1, num_sanity_val_steps=0)
    assert_kernel_of(second.latest["val"], seen)
