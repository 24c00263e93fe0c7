"""Keep the broadcast that Lightning makes on SIGTERM from meeting a collective of ours.

Its handler broadcasts wherever the signal finds a rank. Another rank may be waiting in one of our
all-reduces by then, where it cannot handle the signal, and both would hang. So the handler only
notes the signal, and the broadcast is made when the rank leaves its loop.
"""

import traceback
from contextlib import suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from lightning_fk._features.host import with_attributes

_HANDLER, _BEFORE_EACH_STEP = "_sigterm_notifier_fn", "_broadcast_sigterm_tensor"


def put_off_broadcast(trainer: Any) -> None:
    """Call it in `setup`, before Lightning registers its handler. An older one has no broadcast."""
    if trainer.world_size > 1 and hasattr(trainer.fit_loop.epoch_loop, _BEFORE_EACH_STEP):
        connector = _connector_of(trainer)
        vars(connector)[_HANDLER] = partial(_handle_alone, connector)


def catch_up(trainer: Any, exception: BaseException | None = None) -> None:
    """At a run's end, restore the handler, and if SIGTERM ended the run, tell the other ranks.

    This joins the broadcast with which they begin their next step, unless it has just raised.
    """
    was_put_off = vars(_connector_of(trainer)).pop(_HANDLER, None)
    if was_put_off and exception and type(exception).__name__ == "SIGTERMException":
        *_, (frame, _) = traceback.walk_tb(exception.__traceback__)
        if frame.f_code.co_name != _BEFORE_EACH_STEP:
            with suppress(type(exception)):
                getattr(trainer.fit_loop.epoch_loop, _BEFORE_EACH_STEP)()


def _connector_of(trainer: Any) -> Any:
    return vars(trainer)["_signal_connector"]


def _handle_alone(connector: Any, *arguments: Any) -> None:
    with with_attributes(dist, {"broadcast": lambda *_, **__: None}):
        getattr(type(connector), _HANDLER)(connector, *arguments)
