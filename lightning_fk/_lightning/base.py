"""The base of our callbacks: accepted by both Lightnings, and pickled as plain data."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytorch_lightning as pl

from lightning_fk import _stored
from lightning_fk._arguments import kept_arguments
from lightning_fk._lightning import sigterm
from lightning_fk._messages import Warner
from lightning_fk._stored import check_format_version

# What `_configure` rebuilds, and the model's logging methods, which Lightning attaches.
_NOT_PICKLED: tuple[str, ...] = (
    "_arguments",
    "_warn",
    "_options",
    "_memory",
    "_rule",
    "_run",
    "_earlier_log",
)
_NOT_PICKLED += ("log", "log_dict")


def _has_unified_package() -> bool:
    """Whether `lightning` is Lightning's. A user's own package of that name is never imported."""
    folders = getattr(find_spec("lightning"), "submodule_search_locations", None) or ()
    return any(Path(folder, "pytorch", "callbacks", "callback.py").exists() for folder in folders)


# `pytorch_lightning` and `lightning.pytorch` are separate copies, and each Trainer accepts only
# subclasses of its own Callback.
if TYPE_CHECKING or not _has_unified_package():
    from pytorch_lightning import Callback as _EitherCallback
else:
    import lightning.pytorch

    class _EitherCallback(pl.Callback, lightning.pytorch.Callback):
        pass


class Callback(_EitherCallback):
    """A pickle holds the arguments, what `_state_to_pickle` gives, and any other attributes."""

    _pickle_version = 1

    def _configure(self, arguments: dict[str, Any]) -> None:
        """Set up from the constructor's `arguments`, by name."""
        self._arguments = kept_arguments(arguments)
        self._warn = Warner(log="pytorch_lightning")

    def _migrated(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments that mean today what these meant in a pickle of an earlier version."""
        return arguments

    def _state_to_pickle(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore(self, stored: dict[str, Any]) -> None:
        raise NotImplementedError

    def _end_run(self, trainer: pl.Trainer) -> None:
        raise NotImplementedError

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        sigterm.catch_up(trainer)
        self._end_run(trainer)

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        sigterm.catch_up(trainer, exception)
        self._end_run(trainer)

    def on_init_end(self, *args: Any, **kwargs: Any) -> NoReturn:
        """The first hook that `transformers.Trainer` calls. Lightning has none of these three."""
        raise TypeError(
            f"{type(self).__name__} is a Lightning callback. For `transformers.Trainer`, use "
            "`lightning_fk.huggingface.FeatureKernelCallback`, and for shaping `ShaperCallback`."
        )

    on_train_begin = on_prediction_step = on_init_end

    def __getstate__(self) -> dict[str, Any]:
        others = {k: v for k, v in vars(self).items() if k not in _NOT_PICKLED}
        ours = {"arguments": self._arguments, "version": self._pickle_version}
        return {"lightning_fk": ours | self._state_to_pickle(), **others}

    def __setstate__(self, state: dict[str, Any]) -> None:
        others = dict(state) if "lightning_fk" in state else _stored.callback_state(state)
        ours = others.pop("lightning_fk")
        version, arguments = ours["version"], ours["arguments"]
        check_format_version(f"This {type(self).__name__}", version, self._pickle_version)
        self._configure(self._migrated(arguments) if version < self._pickle_version else arguments)
        self._restore(ours)
        vars(self).update(others)
