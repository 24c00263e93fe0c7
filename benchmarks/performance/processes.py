"""Call a function of the benchmark in a fresh interpreter."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
# Otherwise glibc keeps freed blocks of up to 32 MiB, and they count as resident.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}
TIMEOUT_SECONDS = 3600


def silence_lightning() -> None:
    """A warning of ours ends the benchmark, since most mean that some work was left out."""
    from lightning_fk._output.findings import KINDS  # This loads a BLAS, which fixes its threads.

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    # The data is random, so a finding is no failure.
    expected = "|".join(["Too few rows", "The linear probe's scores leave out", *KINDS])
    warnings.filterwarnings("error", f"lightning_fk: (?!{expected})")


def call(function: str, *arguments: Any, environment: dict[str, str] | None = None) -> Any:
    """Call "MODULE.FUNCTION" of this package. Its arguments and result travel as JSON."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        subprocess.run(
            [sys.executable, "-m", __name__, function, json.dumps(arguments), result],
            env=os.environ | ONE_THREAD | {"PYTHONPATH": str(ROOT)} | (environment or {}),
            stdout=subprocess.DEVNULL,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
        return json.loads(result.read_text())


def call_for_memory(function: str, *arguments: Any) -> Any:
    return call(function, *arguments, environment=RETURN_FREED_MEMORY)


def call_here(function: str, *arguments: Any) -> Any:
    module, name = function.split(".")
    return getattr(import_module(f"{__package__}.{module}"), name)(*arguments)


if __name__ == "__main__":
    function, arguments, result = sys.argv[1:]
    silence_lightning()
    Path(result).write_text(json.dumps(call_here(function, *json.loads(arguments))))
