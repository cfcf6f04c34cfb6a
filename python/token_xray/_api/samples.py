"""Measures a step that trains on prompts and completions."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from token_xray._objectives.sample_batches import SampleBatch
from token_xray._results.report import Report
from token_xray._support.options import Options
from token_xray._trials.measurements import Job, measure_step
from token_xray._trials.sample_trial import Samples, SampleTrial
from token_xray._trials.trial import Trial

_OPERATION = "xray_samples"
Step = Callable[[Any, Samples], object]


@dataclass(frozen=True, kw_only=True)
class _SampleJob(Job):
    batch: SampleBatch
    # The objective allows for the rounding of its log-probabilities, so float32 would not help.
    may_use_float32 = False

    def trial(self) -> SampleTrial:
        return SampleTrial(self.operation, self.batch, self.options)

    def second_argument(self, trial: Trial) -> Samples:
        assert isinstance(trial, SampleTrial)
        return trial.samples()


def xray_samples(
    step: Step, batch: SampleBatch, seed: int = 0, world: int | None = None, **options: Any
) -> Report:
    """Runs `step(model, samples)` on a batch of prompts and completions, and reads the weights.

    The batch comes from `rollout_groups`, `preference_pairs`, `unpaired_preferences` or
    `completions`. `samples` has `rows`, a `reference` and an `old_policy`. The report knows the
    weights that the batch's objective asks for, so `report.assert_weights()` takes no argument.
    With `world`, the step runs on that many new ranks, as in `xray_ddp`.
    The options are those of `xray`, less the ones about prompts, BOS and EOS.
    """
    __tracebackhide__ = True
    if not callable(step) or not isinstance(batch, SampleBatch):
        raise TypeError(
            f"{_OPERATION}: give a function of (model, samples), and a batch from rollout_groups, "
            f"preference_pairs, unpaired_preferences or completions; these are a "
            f"{type(step).__name__} and a {type(batch).__name__}."
        )
    declared = Options.of(_OPERATION, seed=seed, **options)
    ranks = None if world is None else operator.index(world)
    job = _SampleJob(_OPERATION, step, declared, world=ranks, batch=batch)
    return job.trial().judged(measure_step(job).reading())
