"""Measures a step that trains on prompts and completions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from token_xray import _core
from token_xray._objectives.sample_batches import SampleBatch
from token_xray._ranks.launch import run_on_ranks
from token_xray._results.report import Report
from token_xray._support.options import Options
from token_xray._trials.sample_trial import Samples, SampleTrial

_OPERATION = "xray_samples"
Step = Callable[[Any, Samples], object]


def _run(trial: SampleTrial, step: Step) -> None:
    __tracebackhide__ = True
    samples = trial.samples()
    trial.run(lambda: step(trial.model, samples))


def _on_rank(step: Step, batch: SampleBatch, options: Options) -> str:
    trial = SampleTrial(_OPERATION, batch, options)
    trial.peers.supervised = True
    _run(trial, step)
    update = trial.result()
    return trial.peers.part(update.reading, trial.batch, update.passes)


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
    trial = SampleTrial(_OPERATION, batch, Options.of(_OPERATION, seed=seed, **options))
    if world is None:
        _run(trial, step)
        return trial.judged(trial.report()._core.reading())
    work = functools.partial(_on_rank, step, batch, trial.options)
    parts = run_on_ranks(_OPERATION, work, operator.index(world), trial.options.timeout)
    return trial.judged(_core.merge_ranks(_OPERATION, parts).reading())
