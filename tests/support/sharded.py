"""One language model in four loops, alone or sharded over two ranks by FSDP2 or DeepSpeed's ZeRO.

Accelerate and Lightning offer those only on GPUs. On CPU ranks their checks of the device are
lifted here, and the rest of their code runs as it is.
"""

import os
import sys
import warnings
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM

import lightning_fk as fk
from lightning_fk._features import heads
from lightning_fk.huggingface import FeatureKernelCallback, ShaperCallback
from tests.support.ddp_scenarios import run_on_this_rank
from tests.support.launches import Launch
from tests.support.memory import NoRoomFor
from tests.support.models import make_trainer
from tests.support.processes import free_port
from tests.support.three_ways import CAN_RESUME, bert, hf_trainer, last_metrics, sentences

BATCH, ACCUMULATED = 8, 2  # A batch is that of all ranks together.
ON_GPUS = os.environ.get("SHARD_ON") == "cuda"
ZERO = "zero1", "zero2", "zero3"


def texts(n):
    """All score as many tokens, so that a loss does not depend on how they are dealt out."""
    scored = torch.arange(5) < 2
    return [x | {"labels": x["input_ids"].where(scored, -100)} for x in sentences(n, seed=n)]


TRAIN, VAL, PROBE = texts(32), texts(21), texts(19)
RULES = (
    {"penalty": "isotropy", "grad_ratio": 0.3},
    {"penalty": "trace", "weight": 0.1, "layers": "model.layers.0"},
    {"effective_rank": 5},
)


def llama():
    """Its head is tied. The embedding has more entries than are sampled, and an odd number."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 9, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=91,
        num_hidden_layers=2,
        initializer_range=0.3,
        tie_word_embeddings=True,
        use_cache=False,
        **sizes,
    )
    return LlamaForCausalLM(config)


def watching():
    return {"layers": "auto", "probe": DataLoader(PROBE, 4), "drift": True, "figures": False}


def zero_config(sharding):
    """With no weight that stays whole, and with prefetching."""
    small = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": BATCH // 2,
        "gradient_accumulation_steps": ACCUMULATED,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": int(sharding[-1]), **small, **buckets},
    }


def whole_weights(model):
    """By the libraries' own means."""
    for module in model.modules():
        getattr(module, "reshard", int)()
    parts = [weight for weight in model.parameters() if weight.requires_grad]
    if hasattr(parts[0], "ds_id"):
        from deepspeed.utils import safe_get_full_fp32_param

        parts = map(safe_get_full_fp32_param, parts)
    return torch.cat(
        [getattr(x, "full_tensor", x.detach)().detach().flatten() for x in parts]
    ).cpu()


def dealt(rows, sharding):
    sampler = DistributedSampler(rows, shuffle=False) if sharding else None
    return DataLoader(rows, BATCH // 2 if sharding else BATCH, sampler=sampler)


def with_fsdp2(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def own_loop(model, train, val, update, rules, options):
    """`update(loss, i)` does what follows the forward pass of batch i."""
    device, logged = next(model.parameters()).device, {}
    with ExitStack() as stack:
        tracker = options and stack.enter_context(closing(fk.Tracker(model, **options)))
        shapers = [stack.enter_context(closing(fk.Shaper(model, **rule))) for rule in rules]
        for source, loader in 2 * [("train", train), ("val", val)]:
            for i, batch in enumerate(loader):
                batch = {name: tensor.to(device) for name, tensor in batch.items()}
                with ExitStack() as watches, torch.set_grad_enabled(source == "train"):
                    if tracker:
                        watches.enter_context(
                            tracker.watch(source, batch, loader=loader, batch_idx=i)
                        )
                    for shaper in shapers:
                        watches.enter_context(shaper.watch(batch))
                    loss = model(**batch).loss
                if source == "train":
                    update(loss + sum(shaper.loss() for shaper in shapers), i)
            for name in [source, "probe"] if tracker else ():
                logged |= tracker.report(name)
        for shaper in shapers:
            logged |= shaper.latest
    return logged


def plain(sharding, rules, options, *, has_own_backward=False):
    model = net = llama().to("cuda" if ON_GPUS and sharding else "cpu")
    if sharding == "fsdp2":
        with_fsdp2(net, init_device_mesh(net.device.type, (2,)))
    if has_own_backward:  # DeepSpeed would divide the gradient at the loss and again at the logits.
        net.register_forward_hook(lambda _, __, output: type(output)(loss=output.loss))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def update(loss, i):
        if sharding in ZERO:
            loss.backward() if has_own_backward else model.backward(loss)
            model.step()
            return
        (loss / ACCUMULATED).backward()
        if (i + 1) % ACCUMULATED == 0:
            optimizer.step()
            optimizer.zero_grad()

    if sharding in ZERO:
        import deepspeed

        model, *_ = deepspeed.initialize(
            model=net, optimizer=optimizer, config=zero_config(sharding)
        )
    loaders = dealt(TRAIN, sharding), dealt(VAL, sharding)
    return net, own_loop(model, *loaders, update, rules, options)


def accelerate_on_cpus(sharding):
    """A context in which a new Accelerator takes CPU ranks for GPUs."""
    AcceleratorState._reset_state(reset_partial_state=True)
    stack, start = ExitStack(), AcceleratorState.__init__

    def start_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
    stack.enter_context(mock.patch.dict(os.environ))
    if sharding and not ON_GPUS:
        backend = "gloo", DistributedType.MULTI_CPU
        stack.enter_context(
            mock.patch.object(PartialState, "_prepare_backend", return_value=backend)
        )
        stack.enter_context(mock.patch.object(AcceleratorState, "__init__", start_with_fsdp))
    return stack


def accelerate(sharding, rules, options):
    with accelerate_on_cpus(sharding):
        plugin = {"cpu": not sharding}
        if sharding == "fsdp2":
            wrap = {"auto_wrap_policy": "transformer_based_wrap", "reshard_after_forward": True}
            plugin["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2, **wrap)
        elif sharding:
            plugin["deepspeed_plugin"] = DeepSpeedPlugin(
                zero_config(sharding), zero3_init_flag=False
            )
        accelerator, net = Accelerator(gradient_accumulation_steps=ACCUMULATED, **plugin), llama()
        loaders = (DataLoader(rows, BATCH // accelerator.num_processes) for rows in (TRAIN, VAL))
        parts = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), *loaders)
        model, optimizer, train, val = parts

        def update(loss, i):
            with accelerator.accumulate():
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()

        return net, own_loop(model, train, val, update, rules, options)


def transformers_trainer(sharding, *callbacks, **settings):
    """Within `accelerate_on_cpus`."""
    if sharding == "fsdp2":
        settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
    elif sharding:
        settings |= {"deepspeed": zero_config(sharding)}
    defaults = {"train": TRAIN, "val": VAL, "gradient_accumulation_steps": ACCUMULATED}
    defaults |= {"use_cpu": not sharding, "ddp_backend": None, "dataloader_pin_memory": False}
    defaults |= {"average_tokens_across_devices": True, "logging_steps": 1, "model": llama()}
    return hf_trainer(*callbacks, ranks=2 if sharding else 1, **defaults | settings)


def transformers(sharding, rules, options):
    callbacks = [ShaperCallback(**rule) for rule in rules]
    callbacks += [FeatureKernelCallback(**options)] if options else []
    with accelerate_on_cpus(sharding):
        logged = last_metrics(trainer := transformers_trainer(sharding, *callbacks))
    last = [entry for entry in trainer.state.log_history if "loss" in entry][-1]
    return trainer.model, logged | {name: x for name, x in last.items() if "fk_" in name}


class Module(pl.LightningModule):
    """Its steps call two modules, and read a weight of its own between them."""

    def __init__(self):
        super().__init__()
        net = llama()
        self.model, self.lm_head, self.loss_function = net.model, net.lm_head, net.loss_function
        self.lm_head.weight = nn.Parameter(self.lm_head.weight.detach().clone())
        self.gain = nn.Parameter(torch.ones(12), requires_grad=False)

    def configure_model(self):
        if self.device_mesh is not None:
            for module in (*self.model.layers, self.model, self.lm_head):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        tokens = self.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        logits = self.lm_head(self.gain * tokens)
        return self.loss_function(logits, batch["labels"], vocab_size=91)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD([x for x in self.parameters() if x.requires_grad], 0.1)


class DeepSpeedOnCPUs(DeepSpeedStrategy):
    setup_environment, setup_distributed = (
        DDPStrategy.setup_environment,
        DDPStrategy.setup_distributed,
    )
    root_device = torch.device("cpu", 0)


def lightning_trainer(sharding, *callbacks, **settings):
    if sharding == "fsdp2":
        settings["strategy"] = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    elif sharding:
        config = zero_config(sharding)
        del config["gradient_accumulation_steps"]
        settings["strategy"] = (DeepSpeedStrategy if ON_GPUS else DeepSpeedOnCPUs)(config=config)
    if sharding:
        settings |= {"devices": 2, "accelerator": "cuda" if ON_GPUS else "cpu"}
    return make_trainer(*callbacks, use_distributed_sampler=False, **settings)


def lightning(sharding, rules, options):
    kinds = fk.SpectrumController, fk.SpectralRegularizer
    callbacks = [kinds["penalty" in rule](**rule) for rule in rules]
    callbacks += [fk.FeatureKernelMonitor(**options)] if options else []
    trainer, module = lightning_trainer(sharding, *callbacks), Module()
    trainer.fit(module, dealt(TRAIN, sharding), dealt(VAL, sharding))
    return module, {name: value.item() for name, value in trainer.callback_metrics.items()}


LOOPS = plain, accelerate, transformers, lightning


def outcome(loop, sharding, rules=RULES, *, is_watched=True):
    model, logged = loop(sharding, rules, watching() if is_watched else None)
    return {"weights": whole_weights(model), "logged": logged}


def with_own_backward(sharding):
    """`loss.backward()` in place of the engine's, which then divides for accumulation by hooks."""
    return outcome(partial(plain, has_own_backward=True), sharding)


def with_the_heads_weights(sharding):
    return outcome(transformers, sharding, [{"penalty": "capacity", "weight": 0.3, "warmup": 0}])


def classifier(sharding):
    """With a bias, labels, checkpointing and a drawn probe."""
    callbacks = FeatureKernelCallback(probe=12, figures=False), ShaperCallback("trace", 0.1)
    with accelerate_on_cpus(sharding):
        data = {"train": sentences(32, 0), "val": sentences(21, 1), "model": bert().float()}
        data["model"]._no_split_modules = ["BertLayer"]  # Accelerate would shard a table twice.
        trainer = transformers_trainer(
            sharding,
            *callbacks,
            gradient_checkpointing=True,
            average_tokens_across_devices=False,
            **data,
        )
        logged = last_metrics(trainer)
    return {"weights": whole_weights(trainer.model), "logged": logged}


def evaluation_alone(sharding):
    with accelerate_on_cpus(sharding):
        callback = FeatureKernelCallback(**watching() | {"drift": False})
        logged = last_metrics(transformers_trainer(sharding, callback), lambda x: x.evaluate())
    return {"weights": torch.zeros(1), "logged": logged}


def resumed(sharding):
    """An unbroken run, and one from its first epoch's checkpoint. FSDP2 cannot resume plain SGD."""
    settings = {"save_strategy": "epoch", "output_dir": "saved", "optim": "adamw_torch", "lr": 0.01}
    runs = []
    for checkpoint in (None, "saved/checkpoint-2"):
        callbacks = [FeatureKernelCallback(**watching()), *(ShaperCallback(**x) for x in RULES)]
        with accelerate_on_cpus(sharding):
            trainer = transformers_trainer(sharding, *callbacks, **settings)
            train = partial(type(trainer).train, resume_from_checkpoint=checkpoint)
            runs.append({"logged": last_metrics(trainer, train)})
        runs[-1]["weights"] = whole_weights(trainer.model)
        torch.distributed.barrier()
    return runs


class Talkative(Module):
    def validation_step(self, batch):
        tokens = self.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        self.example = tokens.tolist() if self.global_rank == 0 else None
        self.lm_head(tokens)


def with_a_step_that_differs_on_one_rank(sharding):
    """The probe ends on the first rank, where the other would go on to gather the head."""
    monitor = fk.FeatureKernelMonitor(probe=8, figures=False)
    trainer = lightning_trainer(sharding, monitor, max_epochs=1)
    trainer.fit(Talkative(), dealt(TRAIN, sharding), dealt(VAL, sharding))
    return {name: x.item() for name, x in trainer.callback_metrics.items() if "num_s" in name}


def with_a_fault_on_one_rank(sharding):
    """In the first batch of the first validation, in which the head is gathered."""

    def mask(batch):
        if (trainer.global_rank, trainer.current_epoch, trainer.validating) == (1, 0, True):
            raise OSError("planted")
        return batch["attention_mask"]

    monitor = fk.FeatureKernelMonitor(mask=mask, figures=False)
    trainer = lightning_trainer(sharding, monitor)
    trainer.fit(Module(), dealt(TRAIN, sharding), dealt(VAL, sharding))
    return monitor.history.curve("val", "num_samples")[0].tolist()


def with_no_memory_for_the_head(sharding):
    """The steps with a report. In the first epoch, one rank has no room for the head."""

    def snapshot_head(*arguments):
        is_full = (trainer.global_rank, trainer.current_epoch) == (1, 0)
        with NoRoomFor(arguments[0].module.weight.nbytes or 1) if is_full else nullcontext():
            return heads.snapshot_head(*arguments)

    monitor = fk.FeatureKernelMonitor(figures=False)
    trainer = lightning_trainer(sharding, monitor, limit_val_batches=0)
    with mock.patch("lightning_fk._tracking.run.snapshot_head", snapshot_head):
        trainer.fit(Module(), dealt(TRAIN, sharding))
    return monitor.history.curve("train", "rkhs_norm")[0].tolist()


class Learner(pl.LightningModule):
    """Its first layer has a `first_rate` of its own. Weights that `look_trained` have a spike."""

    def __init__(self, rate, first_rate, look_trained):
        super().__init__()
        torch.manual_seed(0)
        self.rates = first_rate, rate
        self.net = nn.Sequential(nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 24), nn.Linear(24, 3))
        for layer in (self.net[0], self.net[2]) if look_trained else ():
            layer.weight.data += 0.1 * torch.outer(torch.randn(24), torch.randn(24))

    def configure_model(self):
        for layer in self.net if self.device_mesh else ():
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        parts = zip((self.net[0], self.net[1:]), self.rates, strict=True)
        return torch.optim.Adam([{"params": list(x.parameters()), "lr": rate} for x, rate in parts])


# For each run, the arguments of its Learner and the kinds that are found in one process.
RUNS = {
    "a layer rests on purpose": ((1e-2, 0.0, False), []),
    "a slow fine-tune": ((3e-6, 3e-6, True), []),
    "as slow from scratch": ((3e-6, 3e-6, False), ["not_learning"]),
    "too fast": ((3.0, 3.0, False), ["exploding"]),
}


def findings(sharding):
    inputs = torch.randn(800, 24, generator=torch.Generator().manual_seed(0))
    rows, found = TensorDataset(inputs, inputs[:, :3]), {}
    for name, (arguments, _) in RUNS.items():
        monitor = fk.FeatureKernelMonitor(figures=False)
        trainer = lightning_trainer(sharding, monitor, max_epochs=1, accumulate_grad_batches=2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer.fit(Learner(*arguments), dealt(rows, sharding))
        found[name] = [finding.kind for finding in monitor.findings if finding.cause is None]
    return found


def with_trl(sharding, rules=RULES[:1], *, is_watched=True):
    """SFT with LoRA, whose head is frozen and never runs as a module."""
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from trl import SFTConfig, SFTTrainer

    from tests.support.words import tokenizer

    def sft(model, arguments, **parts):
        return SFTTrainer(model, arguments, processing_class=tokenizer(), **parts)

    model = get_peft_model(llama(), LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
    callbacks = [ShaperCallback(**rule) for rule in rules]
    callbacks += [FeatureKernelCallback(probe=12, figures=False)] if is_watched else []
    train, val = (
        Dataset.from_list([{"input_ids": x["input_ids"].clamp(min=1).tolist()} for x in rows])
        for rows in (TRAIN, VAL)
    )
    with accelerate_on_cpus(sharding):
        kinds = {"kind": sft, "arguments": SFTConfig, "bf16": False}
        trainer = transformers_trainer(
            sharding, *callbacks, model=model, train=train, val=val, **kinds
        )
        logged = last_metrics(trainer, lambda x: x.train())
    return {"weights": whole_weights(trainer.model), "logged": logged}


def with_tensor_parallelism(sharding):
    """It comes last, since DeepSpeed keeps its groups of ranks."""
    import deepspeed

    config, net = zero_config(sharding) | {"tensor_parallel": {"autotp_size": 2}}, llama()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    fk.Tracker(deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0])


def scenarios(sharding):
    """By name, functions of the sharding. Those that give weights give the same in one process."""
    named = {}
    for loop in LOOPS:
        named[loop.__name__] = partial(outcome, loop)
        named[f"{loop.__name__}, unwatched"] = partial(outcome, loop, is_watched=False)
    others = [with_the_heads_weights, findings]
    others += [with_own_backward] if sharding in ZERO else []
    others += [evaluation_alone, with_trl] if sharding == "zero3" else []
    if sharding in ("fsdp2", "zero3"):
        others += [classifier, with_a_step_that_differs_on_one_rank, with_a_fault_on_one_rank]
        others += [with_no_memory_for_the_head]
        others += [resumed] if CAN_RESUME else []
    others += [with_tensor_parallelism] if sharding == "zero1" else []
    return named | {scenario.__name__: scenario for scenario in others}


def launch(folder, sharding, *only, **environment):
    """Run the scenarios, or `only` some, on two ranks."""
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    shared = {"DS_ACCELERATOR": "cpu", "PATH": programs, "MASTER_PORT": str(free_port())}
    return Launch.of("tests.support.sharded", 2, folder, sharding, *only, **shared | environment)


def assert_close(found, alone):
    """To the rounding of float32, in which these train. Some values are small differences."""
    torch.testing.assert_close(found["weights"], alone["weights"], rtol=0, atol=1e-5)
    assert found["logged"] == pytest.approx(alone["logged"], rel=1e-4, abs=1e-6)


def main(sharding, *only):
    os.environ |= {"RANK": os.environ["LOCAL_RANK"], "LOCAL_WORLD_SIZE": "2"}
    if ON_GPUS:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    named = []
    for name, scenario in scenarios(sharding).items():
        if name in only or not only:
            named.append(partial(lambda run, sharding, *_: run(sharding), scenario, sharding))
            named[-1].__name__ = name
    run_on_this_rank(named, "nccl" if ON_GPUS else "gloo")


if __name__ == "__main__":
    main(*sys.argv[1:])
