"""transformers' GPT-2 and Llama models, on batches of random tokens."""

from collections.abc import Callable, Iterator

import torch
import transformers
from torch import Tensor, nn

import lightning_fk as fk
from benchmarks.performance import first_step, memory, processes
from benchmarks.performance.overhead import accelerator_rows, own_work_row
from benchmarks.performance.own_work import metered
from benchmarks.performance.settings import Epoch, Settings
from benchmarks.performance.table import Row, Target, mebibytes
from benchmarks.performance.training import Workload, ready_batches, seconds_to_fit

CONFIG = transformers.GPT2Config()
NO_FLOAT64_HEAD = Target("no such copy: under 1×", lambda ratio: ratio < 1, "{:.2f}", "×")


def distilgpt2() -> nn.Module:
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def untrained_gpt2() -> nn.Module:
    return transformers.GPT2LMHeadModel(CONFIG)


def workload(
    name: str,
    network: Callable[[], nn.Module],
    shape: tuple[int, int],
    epoch: Epoch,
    device: str = "cpu",
) -> Workload:
    sequences, tokens = shape

    def batch() -> dict[str, Tensor]:
        ids = torch.randint(CONFIG.vocab_size, shape, device=device)
        lengths = torch.randint(3 * tokens // 4, tokens + 1, (sequences, 1), device=device)
        is_real = torch.arange(tokens, device=device) < lengths
        labels = ids.masked_fill(~is_real, -100)
        return {"input_ids": ids, "attention_mask": is_real.long(), "labels": labels}

    return Workload(
        f"{name}, batch {sequences} × {tokens:,} tokens",
        network,
        *(ready_batches(batch, count) for count in epoch),
        loss=lambda model, batch: model(**batch).loss,
        learning_rate=5e-5,
        device=device,
    )


def largest_rise_in_a_hook() -> int:
    """With one short batch of each kind, so that no hook has much to free before it allocates."""
    rises: list[int] = []
    callbacks = metered(fk.FeatureKernelMonitor(), lambda hook: memory.noting_rise(rises))
    seconds_to_fit(workload("distilgpt2", distilgpt2, (2, 16), Epoch(1, 1)), *callbacks)
    return max(rises)


def head_copy_row() -> Row:
    work = "peak memory within any one hook of the monitor, distilgpt2"
    if not memory.IS_MEASURABLE:
        return memory.not_measured(work)
    rise = processes.call_for_memory("language.largest_rise_in_a_hook")
    copy = 8 * CONFIG.vocab_size * CONFIG.n_embd
    detail = f"{mebibytes(rise)} against {mebibytes(copy)}; a float32 copy counts 0.5×"
    return NO_FLOAT64_HEAD.row(work, "a float64 copy of the whole head", [rise / copy], detail)


def distilgpt2_rows(settings: Settings) -> Iterator[Row]:
    model = workload("distilgpt2", distilgpt2, (4, 128), settings.gpt_epoch)
    for figures in (True, False):
        yield own_work_row(model, 0.01, figures)
    yield head_copy_row()


def checkpointed_llama(sequences: int, tokens: int) -> Workload:
    """Deep, with a small vocabulary, so that neither weights nor logits hide the activations."""
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=16,
        num_attention_heads=4,
        use_cache=False,
    )

    def network() -> nn.Module:
        model = transformers.LlamaForCausalLM(config)
        model.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[no-untyped-call]
        return model

    def batch() -> dict[str, Tensor]:
        ids = torch.randint(config.vocab_size, (sequences, tokens))
        return {"input_ids": ids, "labels": ids}

    return Workload(
        f"checkpointed Llama, batch {sequences} × {tokens:,} tokens",
        network,
        ready_batches(batch, 1),
        loss=lambda model, batch: model(**batch).loss,
    )


def llama_first_step_rows(settings: Settings) -> Iterator[Row]:
    for shape in settings.llama_batches:
        yield first_step.memory_row(checkpointed_llama, shape)


def gpt2_rows(settings: Settings) -> Iterator[Row]:
    gpt2 = workload("GPT-2 (124M)", untrained_gpt2, (8, 1024), settings.cuda_epoch, "cuda")
    yield from accelerator_rows(gpt2, settings.least_repeats)
