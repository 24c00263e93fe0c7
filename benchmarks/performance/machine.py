"""The line that says where the figures come from."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_info

PACKAGES = ("numpy", "pytorch-lightning", "torchmetrics", "torchvision", "transformers")


def processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def describe(device: str) -> str:
    hardware = f"{processor()}, {os.cpu_count()} cores"
    if device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}; {hardware}"
    threads = [f"torch {torch.get_num_threads()}"] + [
        f"{pool['internal_api']} {pool['num_threads']}"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    versions.append(f"NumPy's BLAS {blas['name']} {blas['version']}")
    return f"{hardware}. Threads: {', '.join(threads)}. {', '.join(versions)}."
