"""A callback's own file in the Trainer's checkpoint folders. It never costs a run or a resume."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from lightning_fk._messages import Warner
from lightning_fk._ranks import Ranks
from lightning_fk._stored import write_whole


def folder_to_write(args: Any, state: Any) -> Path | None:
    """In `on_save`, the checkpoint that the Trainer has just saved, if this rank writes to it."""
    folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
    return folder if args.should_save and folder.exists() else None


def save_state(folder: Path, name: str, state: Callable[[], dict[str, Any]], warn: Warner) -> None:
    with warn.instead_of_failing(f"Saving the state of {name!r}"):
        if content := state():
            write_whole(_path(folder, name), content)


def saved_state(folder: str | None, name: str, ranks: Ranks, warn: Warner) -> dict[str, Any]:
    """What the first rank finds in the checkpoint `folder`, or else {}. All ranks must call."""
    if not folder:
        return {}
    state: dict[str, Any] = {}
    with warn.held_back():
        if ranks.is_first and (path := _path(folder, name)).exists():
            with warn.instead_of_failing(f"Reading {path}"):
                state = torch.load(path, map_location="cpu", weights_only=True)
        return ranks.from_first(state)


def _path(folder: str | Path, name: str) -> Path:
    return Path(folder, f"feature_kernel_{quote(name, safe='')}.pt")
