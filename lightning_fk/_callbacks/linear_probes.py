"""Choose the rows that the linear probe is fitted on, and tell when that fit cannot be used."""

from collections.abc import Mapping

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_fk._callbacks import internals
from lightning_fk._callbacks.prober import ProbePass, Prober
from lightning_fk._callbacks.recorder import Recorder
from lightning_fk._callbacks.reporter import Reporter
from lightning_fk._capture.isolation import has_lazy_weights
from lightning_fk._messages import Warner
from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.supervised import LinearProbe

# A fit on the training rows spans moving weights anyway, so a smaller change does it no harm.
_SAME_WEIGHTS = 0.01
_SAMPLED_WEIGHTS = 1024


class LinearProbes:
    def __init__(
        self, trainer: pl.Trainer, recorder: Recorder, reporter: Reporter, warn: Warner
    ) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._reporter = reporter
        self._warn = warn
        self.last_interval: Mapping[str, Totals] | None = None  # of `every_n_steps`
        self._sampled = None if internals.shards_weights(trainer) else _last_trained_matrix(trainer)
        self._trained_weights: Tensor | None = None

    def note_trained_weights(self) -> None:
        """After each batch, since averaged weights can be swapped in at any hook from there on."""
        is_due = internals.validation_may_follow(self._trainer)
        self._trained_weights = self._sample_weights() if is_due else None

    def fit(self, prober: Prober | None) -> ProbePass | None:
        """Give the recorder its fits, and return any pass of the probe. All ranks must call."""
        self._reporter.why_no_fit = None
        model, done, fits = self._trainer.lightning_module, None, {}
        if prober is not None and prober.may_have_labels and not has_lazy_weights(model):
            done = prober.run(with_checksum=True)
            fits = self._fit_on(done.found)
        # Every rank has the same pooled sums, but a fit could fail on one alone.
        if done is None or not any(map(self._is_usable, done.found.values())):
            found = self.last_interval or self._recorder.totals("train")
            if not any(map(self._is_usable, found.values())):
                self._reporter.why_no_fit = "no probe or training rows had labels to fit it on"
            elif internals.on_any_rank(self._trainer, self._weights_were_swapped()):
                self._reporter.why_no_fit = "validation uses other weights than training"
            else:
                fits = self._fit_on(found)
        self._recorder.linear_probes = fits
        return done

    def _fit_on(self, found: Mapping[str, Totals]) -> dict[str, LinearProbe]:
        fits = {}
        for key, totals in found.items():
            if totals.labelled is not None and self._is_usable(totals):
                with self._warn.instead_of_failing("Fitting the linear probe"):
                    fits[key] = LinearProbe.fit(totals.labelled.paired())
        return fits

    def _is_usable(self, totals: Totals) -> bool:
        return self._reporter.why_unusable(totals.labelled) is None

    def _sample_weights(self) -> Tensor | None:
        weight = (
            None if self._sampled is None else self._sampled[0]._parameters.get(self._sampled[1])
        )
        if weight is None or is_lazy(weight):
            return None
        return weight.detach().flatten()[:_SAMPLED_WEIGHTS].clone()

    def _weights_were_swapped(self) -> bool:
        trained, now = self._trained_weights, self._sample_weights()
        if trained is None or now is None or trained.shape != now.shape:
            return False
        return bool((now.float() - trained.float()).norm() > _SAME_WEIGHTS * trained.float().norm())


def _last_trained_matrix(trainer: pl.Trainer) -> tuple[nn.Module, str] | None:
    """Its module and name, which outlast a swap of the parameter itself."""
    places = [
        (module, name)
        for module in trainer.lightning_module.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.requires_grad and (is_lazy(weight) or (weight.ndim > 1 and not weight.is_sparse))
    ]
    return places[-1] if places else None
