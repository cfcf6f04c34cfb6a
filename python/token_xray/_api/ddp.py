"""Measures a data-parallel step on ranks that it starts itself."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from token_xray import _core
from token_xray._ranks.launch import run_on_ranks
from token_xray._results.report import Report
from token_xray._support.arguments import integers
from token_xray._support.options import Options, precision

_OPERATION = "xray_ddp"


def _on_rank(step: Callable[..., object], lengths: list[int] | None, options: Options) -> str:
    # The launcher does without transformers, which takes seconds to import.
    from token_xray._trials.trial import Trial

    trial = Trial(_OPERATION, options.layout(_OPERATION, lengths), options)
    trial.peers.supervised = True
    trial.run(lambda: step(trial.model, trial.batch.sequences))
    update = trial.result()
    return trial.peers.part(update.reading, trial.batch, update.passes)


def xray_ddp(
    step: Callable[[Any, list[list[int]]], object],
    lengths: Iterable[int] | None = None,
    world: int = 2,
    seed: int = 0,
    **options: Any,
) -> Report:
    """Runs `step(model, sequences)` in `world` new processes, and compares their gradients.

    Each rank has torch.distributed set up on Gloo. The step gets all sequences, picks its own, and
    wraps the model itself, in DDP or with fully_shard. It travels by cloudpickle, so it may be a
    closure. A rank that fails, or takes over `timeout` seconds (default 60), raises RankFailure.
    The other options are those of `xray`.
    """
    __tracebackhide__ = True
    if not callable(step):
        raise TypeError(
            f"{_OPERATION}: the step must be a function of (model, sequences), but is a "
            f"{type(step).__name__}."
        )
    if not hasattr(world, "__index__"):
        raise TypeError(f"{_OPERATION}: the world size must be an integer, but is {world!r}.")
    declared = Options.of(_OPERATION, seed=seed, **options)
    given = None if lengths is None else integers(_OPERATION, "lengths", lengths)
    declared.layout(_OPERATION, given)
    declared.loss(_OPERATION)
    precision(declared.stored)
    work = functools.partial(_on_rank, step, given, declared)
    parts = run_on_ranks(_OPERATION, work, operator.index(world), declared.timeout)
    return Report(_core.merge_ranks(_OPERATION, parts))
