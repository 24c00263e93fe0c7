"""Decide when a step is surveyed, and have the ranks agree on what was found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic

from torch import Tensor

from lightning_fk._capture.choice import Choice, Plan, Stage, choose
from lightning_fk._capture.compilation import compiled_methods
from lightning_fk._capture.host import Host
from lightning_fk._capture.isolation import fixed_randomness
from lightning_fk._capture.options import CaptureOptions
from lightning_fk._capture.recipe import Recorder
from lightning_fk._capture.samples import SampleStore
from lightning_fk._capture.survey import Survey
from lightning_fk._capture.watchlist import T, WatchList
from lightning_fk._messages import Warner

# Steps may run no layer at first, as while an agent fills its buffer.
_MOST_SURVEYS = 100


class Finder(Generic[T]):
    """Surveys the first step of each stage, and keeps `watched` on the modules of the best plan."""

    def __init__(
        self,
        host: Host,
        options: CaptureOptions,
        watched: WatchList[T],
        warn: Warner,
        *,
        with_graph: bool,
    ) -> None:
        self.plan: Plan | None = None
        self.survey: Survey | None = None  # while one is running
        self.modules_that_ran: list[str] = []
        self.wants_a_recording = False  # of the next training step, in `recorder`
        self.recorder: Recorder | None = None
        self._host, self._options, self._watched = host, options, watched
        self._warn, self._with_graph = warn, with_graph
        self._has_to_choose = options.head is None or options.layers is None
        self._surveys: Counter[Stage] = Counter()
        self._agreed_stage = 0

    @property
    def may_choose_again(self) -> bool:
        return self._chooses_in(Stage.TRAINING)

    def start(self, stage: Stage, batch: Any) -> None:
        """Survey the step on `batch` that follows, if there is anything to learn from it."""
        self.stop()
        if self._surveys[stage] >= _MOST_SURVEYS:
            return
        compiles = self.compiles()
        records = self.wants_a_recording and stage is Stage.TRAINING
        if compiles and stage is Stage.TRAINING and self._chooses_in(stage) and not records:
            self._settle_if_conclusive()
        chooses = self._chooses_in(stage)
        # The order of the rows alone is not worth a step without compilation.
        if compiles and not (chooses or records):
            self._surveys[stage] = _MOST_SURVEYS
            return
        max_width = None if self._with_graph else self._options.max_width
        samples = SampleStore(is_needed=chooses, with_graph=self._with_graph, max_width=max_width)
        self.survey = Survey(self._host.model, samples)
        if records:
            self.recorder = self.survey.recorder = Recorder(self._host.model, batch)

    def stop(self, loss: Tensor | None = None) -> Survey | None:
        survey, self.survey = self.survey, None
        if survey is not None:
            survey.stop(loss)
        return survey

    def conclude(self, survey: Survey, stage: Stage) -> list[T]:
        """Choose by `survey`, and return the new taps. In training, all ranks must call."""
        ran = sorted(survey.calls, key=lambda call: call.path.count("."))
        self.modules_that_ran = list(
            dict.fromkeys([*self.modules_that_ran, *(c.name for c in ran)])
        )
        self._surveys[stage] += 1
        if not self._chooses_in(stage):
            self._surveys[stage] = _MOST_SURVEYS
            return []
        head = True if self._options.head is None else self._options.head
        # A model's `get_classifier` may turn out to build a layer, and so draw random numbers.
        plan = None
        with self._warn.instead_of_failing("Finding the head"), fixed_randomness(self._host.device):
            model, wants_backbone = self._host.model, self._options.layers is None
            plan = choose(survey, model, head, wants_backbone, stage, compiles=self.compiles())
        if stage is Stage.TRAINING:
            plan = self._best_of_ranks(plan)
        if plan is None:
            return []
        self._surveys[stage] = _MOST_SURVEYS
        return self.adopt(plan)

    def start_over(self) -> None:
        """After the model has changed on all ranks, choose again by the next step."""
        self.plan, self._surveys, self._agreed_stage = None, Counter(), 0
        self._watched.watch(())

    def adopt(self, plan: Plan) -> list[T]:
        self.plan = plan
        return self._watched.watch(plan.chosen)

    def agree(self) -> list[T]:
        """Take the plan of the ranks, which may have chosen apart in evaluation. All must call."""
        if not self._has_to_choose or self._agreed_stage >= Stage.EARLIER_TRAINING:
            return []
        plan = self._best_of_ranks(self.plan)
        return [] if plan is None else self.adopt(plan)

    @contextmanager
    def watching_spares(self) -> Iterator[None]:
        """Also watch what a training step may yet show to be the head or the backbone."""
        chosen, spares = (self.plan.chosen, self.plan.spares) if self.plan else ((), ())
        watched = {location.unlabelled for location in self._watched.taps}
        self._watched.watch([*chosen, *(Choice(at, "") for at in spares if at not in watched)])
        try:
            yield
        finally:
            self._watched.watch(chosen)

    def _settle_if_conclusive(self) -> None:
        """An uncompiled training step rounds differently, and can need more memory."""
        own = self.plan if self.plan and self.plan.stage > Stage.PROBE else None
        if not self._host.ranks.any(own is None or not own.is_conclusive) and own:
            self.adopt(self._best_of_ranks(own._replace(stage=Stage.TRAINING)) or own)

    def compiles(self) -> bool:
        return self._host.is_compiled or bool(compiled_methods(self._host.outermost))

    def _chooses_in(self, stage: Stage) -> bool:
        return self._has_to_choose and (self.plan is None or self.plan.stage < stage)

    def _best_of_ranks(self, own: Plan | None) -> Plan | None:
        """That of the first rank that has seen the most telling stage."""
        ranks = self._host.ranks
        (stages,) = ranks.gather(0 if own is None else int(own.stage))
        if max(stages) <= self._agreed_stage:
            return own
        self._agreed_stage = max(stages)
        return ranks.from_rank(stages.index(max(stages)), own)
