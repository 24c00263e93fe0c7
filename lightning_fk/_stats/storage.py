"""Files of plain tensors, with a format version."""

import uuid
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lightning_fk._messages import check_format_version

_KIND = "lightning_fk.FeatureKernel"
FORMAT_VERSION = 1


def write(path: str | PathLike[str], content: dict[str, Any]) -> None:
    """Write `content` from the CPU. An existing file is replaced only once the new one is whole."""
    content = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, content)
    unfinished = Path(f"{path}.{uuid.uuid4().hex}.unfinished")  # All ranks may write at once.
    try:
        with unfinished.open("wb") as file:
            torch.save({"kind": _KIND, "version": FORMAT_VERSION, **content}, file)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read(path: str | PathLike[str]) -> dict[str, Any]:
    with Path(path).open("rb") as file:
        try:
            # torch writes checksums, but does not check them.
            if zipfile.ZipFile(file).testzip() is not None:
                raise ValueError("a checksum is wrong")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise damaged(path, error) from error
    if not isinstance(content, dict) or content.get("kind") != _KIND:
        raise ValueError(f"{path} holds no FeatureKernel. Load a file that `save` wrote.")
    check_format_version(path, content.get("version"), FORMAT_VERSION)
    return content


def damaged(path: str | PathLike[str], error: Exception) -> ValueError:
    return ValueError(
        f"{path} is damaged, or is not a saved FeatureKernel ({type(error).__name__}). "
        "Restore it from a copy, or compute the kernel again."
    )
