"""With no argument, every tool finds the features that each model of the zoo notes by hand."""

import copy
import pickle

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_fk as fk
from tests.support import dense, reference, zoo
from tests.support.handwritten import assert_same_weights, weights
from tests.support.models import count_hooks, make_trainer, read_tensors
from tests.support.zoo import BATCHES, ZOO, assert_kernel_of, batches, mlp

each_model = pytest.mark.parametrize("kind", ZOO)


def fitted(model, *callbacks, **settings):
    settings = {"max_epochs": 1, "num_sanity_val_steps": 0} | settings
    make_trainer(*callbacks, **settings).fit(model, batches(), batches())
    return model


def assert_found(latest, model, source):
    seen = [(key[1], rows) for key, rows in model.seen.items() if key[0] == (source == "train")]
    names = {f"{source}/{layer}".rstrip("/"): rows for layer, rows in seen}
    assert {name for name in latest if name.startswith(source)} == names.keys()
    for name, rows in names.items():
        assert_kernel_of(latest[name], rows)


@each_model
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_the_monitor_finds_them_and_changes_nothing(kind, sanity_steps, information):
    class Forget(Callback):
        def on_sanity_check_end(self, trainer, model):
            model.seen.clear()

    monitor = fk.FeatureKernelMonitor()
    model = fitted(kind(), monitor, Forget(), num_sanity_val_steps=sanity_steps)
    for source in ("train", "val"):
        assert_found(monitor.latest, model, source)
    (table,) = [line for line in information if "a row is" in line]
    assert table.splitlines()[2].split()[0] == kind.watched
    summary = monitor.latest["val"].summary()
    assert ("rkhs_norm" in summary) == kind.has_norms
    if kind.has_norms:
        rows = torch.cat(model.seen[False, ""])
        truth = fk.FeatureKernel.from_features(rows, **model.weights()).summary()
        assert summary["rkhs_norm"] == reference.close(truth["rkhs_norm"])
    assert torch.equal(weights(model), weights(fitted(kind())))
    assert count_hooks(model) == 0
    assert not any({"forward", "encode"} & vars(module).keys() for module in model.modules())


@each_model
def test_validation_alone_finds_them(kind):
    make_trainer(monitor := fk.FeatureKernelMonitor()).validate(model := kind(), batches())
    assert_found(monitor.latest, model, "val")


@each_model
def test_a_tracker_finds_them(kind):
    tracker = fk.Tracker(model := kind())
    for batch in BATCHES:
        with tracker.watch("train", batch):
            loss = model.training_step(batch)
        loss.backward()
    tracker.report("train")
    tracker.close()
    assert_found(tracker.latest, model, "train")


@each_model
@pytest.mark.filterwarnings("ignore:lightning_fk.*but no norms")
def test_the_analysis_tools_find_them(kind):
    options = {"forward": lambda model, batch: model.loss(batch), "progress": False}
    kernel = fk.feature_kernel(model := kind(), BATCHES, **options)
    rows = torch.cat(model.seen[False, ""])
    assert_kernel_of(kernel, rows)
    again = pickle.loads(pickle.dumps(kernel))
    assert torch.equal(fk.analysis.features_of(again, model, BATCHES, **options), rows)


@each_model
def test_the_regularizer_shapes_them_from_the_first_batch(kind):
    ours = fitted(kind(), fk.SpectralRegularizer("trace", 2), fk.FeatureKernelMonitor())
    assert_same_weights(ours, fitted(kind(trace_weight=2)), unlike=fitted(kind()))


@pytest.mark.slow
@each_model
def test_a_shaper_shapes_them_from_the_first_batch(kind):
    shaper = fk.Shaper(model := kind(), "trace", 2)
    optimizer = model.configure_optimizers()
    for batch in BATCHES:
        with shaper.watch(batch):
            loss = model.training_step(batch)
        optimizer.zero_grad()
        (loss + shaper.loss()).backward()
        optimizer.step()
    shaper.close()
    assert_same_weights(model, fitted(kind(trace_weight=2)), unlike=fitted(kind()))


@pytest.mark.parametrize("kind", [zoo.TargetNetwork, zoo.Siamese, zoo.Autoencoder])
def test_drift_starts_before_the_choice_is_final(kind):
    monitor = fk.FeatureKernelMonitor(probe=BATCHES, probe_forward=kind.loss, drift=True)
    trainer = make_trainer(monitor, max_epochs=1)
    trainer.fit(model := kind(), batches())
    before, after = kind().eval(), model.eval()
    for one in (before, after):
        one.seen.clear()
        for batch in BATCHES:
            one.loss(batch)
    for (_, layer), rows in after.seen.items():
        truth = dense.unbiased_cka(
            torch.cat(before.seen[False, layer]).numpy(), torch.cat(rows).numpy()
        )
        name = "/".join(filter(None, ["fk_probe", layer, "cka_to_start"]))
        assert trainer.callback_metrics[name].item() == reference.close(truth)
    assert len(monitor.state_dict()["features"]) == len(after.seen)


class Mimic(zoo.Specimen):
    """Without gradients, nothing tells which of its two networks learns."""

    def build(self):
        self.first, self.second = mlp(8, 5, 2), mlp(8, 6, 2)

    def loss(self, x):
        return (self.through(self.first, x) - self.second(x).detach()).square().mean()


def test_training_overrules_the_sanity_check_and_its_choice_lasts():
    monitor = fk.FeatureKernelMonitor(probe=[-zoo.INPUTS], probe_forward=Mimic.loss, drift=True)
    trainer = make_trainer(monitor, max_epochs=1)
    trainer.fit(model := Mimic(), batches(), batches())
    assert_kernel_of(monitor.latest["train"], model.seen[True, ""])
    assert 0 < trainer.callback_metrics["fk_probe/cka_to_start"] < 1
    model.seen.clear()
    trainer.test(model, batches(), verbose=False)
    assert_kernel_of(monitor.latest["test"], model.seen[False, ""])


def test_only_the_loss_decides_and_not_what_is_logged():
    class Logging(zoo.Spares):
        def loss(self, x):
            self.log("spare", self.discarded(self.body(x)).mean())
            self.body(x.clone().requires_grad_()).sum().backward()
            return super().loss(x)

    model = fitted(Logging(), monitor := fk.FeatureKernelMonitor(layers=()), limit_val_batches=0)
    assert_found(monitor.latest, model, "train")


def test_validation_that_logs_a_statistic_and_returns_predictions():
    class Predicting(zoo.DefinedFirst):
        def validation_step(self, batch, batch_idx):
            self.log("spread", self.body[0](batch).std())
            return self(batch).argmax(dim=1)

    make_trainer(monitor := fk.FeatureKernelMonitor()).validate(model := Predicting(), batches())
    assert_found(monitor.latest, model, "val")


def test_a_frozen_backbone():
    model = zoo.DefinedFirst()
    model.body.requires_grad_(False)
    fitted(model, monitor := fk.FeatureKernelMonitor())
    assert_found(monitor.latest, model, "train")


class Declaring(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.fc, self.auxiliary = nn.Linear(8, 5), nn.Linear(5, 2), mlp(5, 9, 2)

    def get_classifier(self):
        return self.fc

    def forward(self, x):
        features = self.body(x)
        return self.fc(features) + self.auxiliary(features)


def test_a_model_that_names_its_head_is_believed():
    assert fk.feature_kernel(Declaring().double(), BATCHES, progress=False).num_features == 5


def test_a_model_whose_named_head_was_removed_has_none():
    model = Declaring().double()
    model.fc, model.auxiliary = nn.Identity(), nn.Identity()
    assert_kernel_of(fk.feature_kernel(model, BATCHES, progress=False), model(zoo.INPUTS))


def test_steps_that_run_no_layer_are_waited_out():
    class Filling(zoo.Skip):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch) if batch_idx > 1 else None

    model = fitted(Filling(), monitor := fk.FeatureKernelMonitor(), limit_val_batches=0)
    assert_found(monitor.latest, model, "train")


def test_no_layers_turns_the_backbone_off():
    fitted(zoo.Siamese(), monitor := fk.FeatureKernelMonitor(layers=()))
    assert monitor.latest.keys() == {"train", "val"}


def test_a_named_head_has_its_backbone_too():
    model = fitted(zoo.Siamese(), monitor := fk.FeatureKernelMonitor("projector.2"))
    assert_found(monitor.latest, model, "train")


def test_a_backbone_that_cannot_be_watched_is_no_error(information):
    model = fitted(zoo.Siamese(), monitor := fk.FeatureKernelMonitor(max_width=6))
    assert monitor.latest.keys() == {"train", "val"}
    assert_kernel_of(monitor.latest["train"], model.seen[True, ""])
    assert sum("'trunk' is not watched" in line for line in information) == 1


def test_a_mask_that_is_not_for_the_backbone(information):
    class Frames(zoo.Autoencoder):
        def loss(self, x):
            tokens = self.encoder.encode(torch.cat([x, -x, 2 * x])).view(3, -1, 5)
            return self.through(self.decoder, tokens.mean(dim=0)[::2]).mean()

    monitor = fk.FeatureKernelMonitor(mask=lambda batch: batch[:, 0] > 0)
    model = fitted(Frames(), monitor)
    assert_kernel_of(monitor.latest["train"], torch.cat(model.seen[True, ""])[zoo.INPUTS[:, 0] > 0])
    assert sum("is not watched from here on" in line for line in information) == 1


def test_each_repeated_block():
    make_trainer(monitor := fk.FeatureKernelMonitor(layers="auto")).validate(
        model := zoo.Autoencoder(), batches(), verbose=False
    )
    assert monitor.latest.keys() == {"val", "val/encoder.blocks.0", "val/encoder.blocks.1"}
    tokens = model.encoder.embed(zoo.INPUTS.view(-1, 4))
    for index, block in enumerate(model.encoder.blocks):
        assert_kernel_of(monitor.latest[f"val/encoder.blocks.{index}"], tokens := block(tokens))


def test_a_key_and_a_method_can_be_named():
    layers = ["encoder[pooled]", "encoder.encode"]
    monitor = fk.FeatureKernelMonitor(False, layers=layers)
    make_trainer(monitor).validate(model := zoo.Embedder(), batches(), verbose=False)
    output = model.encoder(zoo.INPUTS)
    assert_kernel_of(monitor.latest["val/encoder[pooled]"], output["pooled"])
    assert_kernel_of(monitor.latest["val/encoder.encode"], output["tokens"].flatten(0, 1))
    with pytest.raises(TypeError, match=r"features only under \['tokens', 'pooled'\]"):
        fk.feature_kernel(model.encoder, BATCHES, layer="<model>[hidden]", progress=False)


def test_a_copy_made_during_a_run_has_plain_methods():
    class Copying(Callback):
        def on_before_backward(self, trainer, model, loss):
            copies.append(copy.deepcopy(model.encoder))
            copies.append(pickle.loads(pickle.dumps(model.encoder)))
            for other in copies[-2:]:
                assert getattr(other.encode, "__self__", None) is other

    copies = []
    fitted(zoo.Autoencoder(), fk.FeatureKernelMonitor(), Copying())
    assert len(copies) == 2 * len(BATCHES)


def test_a_penalty_on_the_weights_of_any_affine_head():
    class Plain(zoo.OwnHead):
        def loss(self, x):
            loss = super().loss(x)
            return loss + 0.3 * fk.penalties.capacity(
                self.of_this_step[0], self.weights()["weight"]
            )

    ours = fitted(zoo.OwnHead(), fk.SpectralRegularizer("capacity", 0.3, warmup=0))
    assert_same_weights(ours, fitted(Plain()), unlike=fitted(zoo.OwnHead()))
    with pytest.raises(ValueError, match="the head is missing"):
        fitted(zoo.Embedder(), fk.SpectralRegularizer("capacity"))


def test_the_table_names_the_other_heads_and_reaches_tensorboard(information):
    logger = TensorBoardLogger("logs")
    fitted(zoo.TwoTasks(), fk.FeatureKernelMonitor(figures=False), logger=logger)
    (said,) = [line for line in information if "a row is" in line]
    (text,) = read_tensors(logger.log_dir, "fk_watched/text_summary")
    assert [line.strip() for line in text.decode().splitlines()] == said.splitlines()[1:]
    assert " ".join(said.splitlines()[2].split()) == (
        "deep.2 input 5 a sample none none the last weighted layer before the loss; "
        "others: 'shallow'"
    )


class Projecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.projector = mlp(8, 9, 9), mlp(9, 5, 2)

    def forward(self, x):
        return self.projector(self.trunk(x))


@pytest.mark.parametrize(("sanity_steps", "has_spare"), [(0, False), (2, False), (2, True)])
def test_a_compiled_model_trains_compiled_in_every_step(sanity_steps, has_spare):
    class Compiled(zoo.Specimen):
        def build(self):
            self.net, self.spare = Projecting(), nn.Linear(2, 2) if has_spare else None
            self.net.compile(backend=backend, fullgraph=True)

        def forward(self, x):
            return self.net(x)

        def on_train_batch_start(self, batch, batch_idx):
            self.note(self.net.projector[:2](self.note(self.net.trunk(batch), "net.trunk")))

        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        validation_step = training_step

    def backend(graph, inputs):
        return lambda *args: (runs.append(torch.is_grad_enabled()), graph(*args))[1]

    torch.compiler.reset()
    runs, monitor = [], fk.FeatureKernelMonitor()
    model = fitted(Compiled(), monitor, num_sanity_val_steps=sanity_steps)
    assert sum(runs) == len(BATCHES)
    assert_found(monitor.latest, model, "train")


def test_a_compiled_backbone_that_is_called_many_times_is_compiled_once():
    class Recurrent(zoo.Specimen):
        def build(self):
            self.cell, self.head = nn.GRUCell(8, 6), mlp(6, 5, 2)
            self.step = torch.compile(lambda *x: self.cell(*x), backend=backend, fullgraph=True)

        def forward(self, x):
            state = self.cell(x)
            for _ in range(20):
                state = self.step(x, self.note(state, "cell"))
            return self.through(self.head, self.note(state, "cell"))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    graphs, monitor = [], fk.FeatureKernelMonitor()
    model = fitted(Recurrent(), monitor, limit_val_batches=0)
    assert_found(monitor.latest, model, "train")
    assert len(graphs) == 1


def test_a_checkpointed_backbone_does_not_break_a_graph():
    class Checkpointing(Projecting):
        def forward(self, x):
            return self.projector(checkpoint(self.trunk, x, use_reentrant=False))

    class Compiled(zoo.Specimen):
        def build(self):
            self.net = Checkpointing()
            self.net.compile(backend="aot_eager", fullgraph=True)

        def training_step(self, batch, batch_idx):
            return self.net(batch).mean()

    torch.compiler.reset()
    fitted(Compiled(), monitor := fk.FeatureKernelMonitor(), limit_val_batches=0)
    assert monitor.latest["train"].num_samples == len(zoo.INPUTS)


class Growing(zoo.DefinedFirst):
    """After an epoch it gets a new head on wider features, and keeps the old as a teacher."""

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            torch.manual_seed(2)
            self.old = self.head.requires_grad_(False)
            self.body[2], self.head = nn.Linear(6, 7).double(), nn.Linear(7, 4).double()
            self.trainer.strategy.setup_optimizers(self.trainer)
            self.seen.clear()

    def forward(self, x):
        if self.current_epoch:
            self.old(x[:, :5])
        return super().forward(x)


@pytest.mark.parametrize("head", [None, "head"])
def test_a_replaced_module_is_followed(head):
    monitor = fk.FeatureKernelMonitor(head, layers=["body.2"])
    model = fitted(Growing(), monitor, max_epochs=2)
    rows = torch.cat(model.seen[False, ""])
    assert_kernel_of(monitor.latest["val"], rows)
    assert_kernel_of(monitor.latest["val/body.2"], model.body(zoo.INPUTS))
    truth = fk.FeatureKernel.from_features(rows, **model.weights()).summary()
    assert monitor.latest["val"].summary()["rkhs_norm"] == reference.close(truth["rkhs_norm"])
    assert count_hooks(model) == 0


class Deepening(zoo.TargetNetwork):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            torch.manual_seed(2)
            self.net = mlp(8, *self.widths, 2).double()
            self.trainer.strategy.setup_optimizers(self.trainer)
            self.seen.clear()


@pytest.mark.parametrize("widths", [(), (6, 7)], ids=["shallower", "deeper"])
def test_the_head_is_found_again_when_what_holds_it_is_replaced(widths):
    def run(*callbacks, weight=0):
        (model := Deepening(weight)).widths = widths
        return fitted(model, *callbacks, max_epochs=2)

    model = run(monitor := fk.FeatureKernelMonitor())
    assert_found(monitor.latest, model, "train")
    if widths:
        assert_same_weights(run(fk.SpectralRegularizer("trace", 2)), run(weight=2), unlike=model)
    else:
        with pytest.warns(UserWarning, match="no longer has a module 'net.2'"):
            run(fk.SpectralRegularizer("trace", 2, head="net.2"))


def test_shaping_follows_a_replaced_module():
    ours = fitted(Growing(), fk.SpectralRegularizer("trace", 2), max_epochs=2)
    by_hand, plain = (fitted(Growing(weight), max_epochs=2) for weight in (2, 0))
    assert_same_weights(ours, by_hand, unlike=plain)
    fitted(Growing(), controller := fk.SpectrumController(effective_rank=2), max_epochs=2)
    assert controller.state_dict()["modules"]["head"]["mean"].shape == (7,)
