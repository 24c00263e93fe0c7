"""What is logged under `fk_shaping/`, against gradients taken by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from tests.support.handwritten import Edited, penalty
from tests.support.models import TRAIN, Net, fp16, loader, make_trainer, read_events
from tests.support.shaping import ratio

X, Y = TRAIN.tensors


def logged(model, *callbacks, batch=(X, Y), **settings):
    trainer = make_trainer(*callbacks, max_epochs=1, limit_val_batches=0, **settings)
    trainer.fit(copy.deepcopy(model), loader([batch], None))
    return {
        name.removeprefix("fk_shaping/"): v.item() for name, v in trainer.callback_metrics.items()
    }


@pytest.mark.parametrize("where", [{}, {"layers": ["body"]}], ids=["head", "layer"])
def test_stacked_penalties_are_each_set_against_the_task_alone(where):
    model = Net(lr=0)
    features = model.body(X)
    task = cross_entropy(model.head(features), Y)
    expected = {}
    for label, name, weight in [
        ("trace", "trace", 2),
        ("op_norm", "op_norm", 5),
        ("trace_2", "trace", 3),
    ]:
        value = penalty(name, features)
        expected |= {
            f"{label}/value": value.item(),
            f"{label}/weight": weight,
            f"{label}/grad_ratio": ratio(weight * value, task, features),
        }
    callbacks = [
        fk.SpectralRegularizer(*what, **where)
        for what in [("trace", 2), ("op_norm", 5), ("trace", 3)]
    ]
    assert logged(model, *callbacks, accumulate_grad_batches=4) == pytest.approx(expected, rel=1e-9)


def test_the_ratio_is_free_of_the_loss_scale():
    def run(**settings):
        return logged(Edited(lr=0).float(), fk.SpectralRegularizer("trace", 2), **settings)

    assert run(plugins=[fp16()]) == pytest.approx(run(), rel=5e-3)  # fp16 has 11 bits


def test_a_loss_that_keeps_its_dimensions():
    class Boxed(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx).reshape(1, 1)

    boxed, plain = (logged(kind(), fk.SpectralRegularizer("trace")) for kind in (Boxed, Net))
    assert boxed == plain


def test_the_tasks_gradient_includes_what_does_not_pass_the_head():
    def other_use(model, features):
        return features.sin().mean()

    model = Edited(other_use, lr=0)
    features = model.body(X)
    task = cross_entropy(model.head(features), Y) + other_use(model, features)
    found = logged(model, fk.SpectralRegularizer("trace", 2))["trace/grad_ratio"]
    assert found == pytest.approx(ratio(2 * penalty("trace", features), task, features), rel=1e-9)


def test_features_that_several_heads_a_layer_and_the_users_own_hook_share():
    class Shared(Net):
        def __init__(self):
            super().__init__(lr=0)
            self.other = nn.Linear(5, 3).double()

        def training_step(self, batch, batch_idx):
            stash = []
            with self.body.register_forward_hook(lambda *call: stash.append(call[2]), prepend=True):
                self.body(batch[0])
            return self.loss(stash[0])

        def loss(self, features):
            return cross_entropy(
                self.head(features) * self.head(features) + self.other(features), Y
            )

    model = Shared()
    features = model.body(X)
    truth = ratio(9 * penalty("trace", features), model.loss(features), features)
    places = [{"head": "head"}, {"head": "other"}, {"layers": "body"}]
    found = logged(model, *(fk.SpectralRegularizer("trace", 9, **place) for place in places))
    for label in ("trace", "trace_2", "trace_3"):
        assert found[f"{label}/grad_ratio"] == pytest.approx(truth, rel=1e-9)


def test_tokens_that_an_in_place_activation_overwrites():
    class Tokens(Net):
        def training_step(self, batch, batch_idx):
            return cross_entropy(self(batch[0]).mean(dim=1), batch[1])

    model, tokens = Tokens(lr=0), torch.stack([X, X.flip(1)], dim=1)
    features = model.body[0](tokens)
    task = cross_entropy(model.head(model.body[2:](features.relu())).mean(dim=1), Y)
    found = logged(model, fk.SpectralRegularizer("trace", 2, layers="body.0"), batch=(tokens, Y))
    assert found["trace/value"] == pytest.approx(features.square().mean().item(), rel=1e-9)
    assert found["trace/grad_ratio"] == pytest.approx(
        ratio(2 * penalty("trace", features), task, features), rel=1e-9
    )


def test_a_map_is_shaped_through_its_spatial_mean():
    model = Net(lr=0)
    model.body = nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 1), nn.Tanh(), nn.Flatten(), nn.Linear(12, 5)
    ).double()
    maps = model.body[:2](X)
    means = maps.mean(dim=(2, 3)).detach().requires_grad_()
    rebuilt = maps + (means - means.detach())[..., None, None]
    task = cross_entropy(model.head(model.body[2:](rebuilt)), Y)
    found = logged(model, fk.SpectralRegularizer("op_norm", 2, layers="body.1"))
    assert found["op_norm/value"] == pytest.approx(penalty("op_norm", means).item(), rel=1e-9)
    assert found["op_norm/grad_ratio"] == pytest.approx(
        ratio(2 * penalty("op_norm", means), task, means), rel=1e-9
    )


def test_maps_of_more_rows_than_one_piece_holds():
    model = Net(lr=0)
    model.body, model.head = nn.Conv2d(1, 16, 1).double(), nn.Conv2d(16, 3, 1).double()
    batch = torch.randn(2, 1, 200, 190, dtype=torch.float64), torch.randint(3, (2, 200, 190))
    maps = model.body(batch[0])
    truth = ratio(2 * maps.square().mean(), cross_entropy(model.head(maps), batch[1]), maps)
    found = logged(model, fk.SpectralRegularizer("trace", 2), batch=batch)
    assert found["trace/value"] == pytest.approx(maps.square().mean().item(), rel=1e-9)
    assert found["trace/grad_ratio"] == pytest.approx(truth, rel=1e-9)


def test_several_layers_log_the_sum_of_their_values_and_of_their_ratios():
    model = Net(lr=0)
    inner = model.body[0](X)
    outer = model.body[2:](inner.relu())
    task, values = (
        cross_entropy(model.head(outer), Y),
        [penalty("trace", f) for f in (inner, outer)],
    )
    ratios = [ratio(values[0], task + values[1], inner), ratio(values[1], task, outer)]
    found = logged(model, fk.SpectralRegularizer("trace", 1, layers=["body.0", "body"]))
    assert found["trace/value"] == pytest.approx(sum(values).item(), rel=1e-9)
    assert found["trace/grad_ratio"] == pytest.approx(sum(ratios), rel=1e-9)


def test_lbfgs_logs_its_first_closure():
    class LineSearch(Net):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    once = logged(Net(), fk.SpectralRegularizer("trace"))
    assert logged(LineSearch(), fk.SpectralRegularizer("trace")) == once


def test_names():
    def frobenius(c):
        return c.norm()

    callbacks = [
        fk.SpectralRegularizer(frobenius),
        fk.SpectralRegularizer(lambda c: c.trace()),
        fk.SpectralRegularizer("op_norm", name="mine"),
        fk.SpectrumController(effective_rank=2),
        fk.SpectrumController(max_op_norm=2),
    ]
    prefixes = ["frobenius", "custom", "mine_shaping/op_norm", "effective_rank", "max_op_norm"]
    assert set(logged(Net(), *callbacks)) == {
        f"{prefix}/{name}" for prefix in prefixes for name in ("value", "weight", "grad_ratio")
    }


def test_the_event_file_has_a_point_for_each_logging_step_and_epoch(tmp_path):
    regularizer = fk.SpectralRegularizer("trace", 1.0, warmup=10)
    trainer = make_trainer(
        regularizer,
        logger=True,
        log_every_n_steps=4,
        accumulate_grad_batches=2,
        limit_val_batches=0,
    )
    trainer.fit(Net(), loader(TRAIN, 2))  # 5 steps an epoch
    curve = read_events(trainer.log_dir)["scalars"]["fk_shaping/trace/weight"]
    assert [event.step for event in curve] == [3, 4, 7, 9]
    assert [event.value for event in curve] == pytest.approx([0.3, 0.4, 0.7, 0.9])
