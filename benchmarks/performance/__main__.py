"""What lightning_fk costs, as ratios within one run: python -m benchmarks.performance"""

import argparse
import os
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from benchmarks.performance import table
from benchmarks.performance.processes import ONE_THREAD, silence_lightning
from benchmarks.performance.settings import SMALL, Settings


class Part(NamedTuple):
    module: str
    function: str = "rows"
    needs: tuple[str, ...] = ()


PARTS = {
    "cpu": {
        "spectrum": Part("spectrum"),
        "report": Part("reports"),
        "ranks": Part("ranks"),
        "counts": Part("counts"),
        "resnet": Part("vision", "resnet18_rows", ("torchvision",)),
        "mlp": Part("mlp"),
        "shaping": Part("vision", "shaping_rows", ("torchvision",)),
        "shaping-limits": Part("shaping_limits"),
        "gpt": Part("language", "distilgpt2_rows", ("transformers",)),
        "first-step": Part("first_step", "time_rows"),
        "first-step-llama": Part("language", "llama_first_step_rows", ("transformers",)),
        "first-step-resnet": Part("vision", "resnet18_first_step_rows", ("torchvision",)),
        "scaling": Part("scaling"),
        "wide": Part("wide"),
    },
    "cuda": {
        "resnet": Part("vision", "resnet50_rows", ("torchvision",)),
        "gpt": Part("language", "gpt2_rows", ("transformers",)),
    },
}


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    names = "; ".join(f"on {device}: {', '.join(parts)}" for device, parts in PARTS.items())
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all ({names})")
    parser.add_argument("--device", choices=PARTS, default="cpu")
    parser.add_argument(
        "--small", action="store_true", help="try the command at sizes too small to judge by"
    )
    return parser


def main() -> None:
    parser = argument_parser()
    options = parser.parse_args()
    available = PARTS[options.device]
    names = options.parts or list(available)
    if unknown := [name for name in names if name not in available]:
        parser.error(f"no part {unknown[0]!r} on {options.device}; there is {', '.join(available)}")

    # A BLAS reads its number of threads when it is loaded, so nothing above imports one.
    os.environ.update(ONE_THREAD)
    import torch

    from benchmarks.performance import machine

    if options.device == "cuda" and not torch.cuda.is_available():
        print("torch finds no CUDA device, so nothing was measured.")
        return
    for name in names:
        if missing := [package for package in available[name].needs if not find_spec(package)]:
            parser.error(f"{name!r} needs {missing[0]}; `make benchmark` installs it")

    silence_lightning()
    settings = SMALL if options.small else Settings()
    print(machine.describe(options.device), table.HEADER, sep="\n\n", flush=True)
    for name in names:
        module, function, _ = available[name]
        for row in getattr(import_module(f"{__package__}.{module}"), function)(settings):
            print(row, flush=True)


if __name__ == "__main__":
    main()
