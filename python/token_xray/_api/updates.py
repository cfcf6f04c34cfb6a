"""Measures an update or an epoch from the change in the probe's weights."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

from token_xray import _core
from token_xray._results.updates import Epoch, Update
from token_xray._trials.measurements import (
    Job,
    Step,
    UpdateJob,
    measure_all_updates,
    measure_one_update,
)


def _updating(job: Job, lr: float | None, clipping: bool) -> UpdateJob:
    if lr is not None and not isinstance(lr, Real):
        raise TypeError(f"{job.operation}: lr must be a number, but is {lr!r}.")
    updating = _core.LoopOptions(None if lr is None else float(lr), bool(clipping))
    _core.require_loop_options(job.operation, updating)
    return UpdateJob(**vars(job), lr=updating.lr, clipping=updating.clipping)


def measure_update(
    step: Step,
    lengths: Iterable[int] | None = None,
    seed: int = 0,
    *,
    lr: float | None = None,
    clipping: bool = False,
    **options: Any,
) -> Update:
    """Runs `step(model, sequences)`, which makes one update with SGD, and reads the change in the
    probe's weights.

    The rate is read from a torch.optim optimizer that holds the probe's parameters. A step that
    updates them by hand or through a copy must give it as `lr`. `clipping` runs the step only once,
    with a gradient so large that clipping acts, and judges the weights up to a common factor. The
    other options are those of `xray`. Under torchrun, every rank gets the update of all ranks.
    """
    __tracebackhide__ = True
    job = Job.checked("measure_update", step, lengths, None, seed=seed, **options)
    return Update(measure_one_update(_updating(job, lr, clipping)))


def measure_ddp_update(
    step: Step,
    lengths: Iterable[int] | None = None,
    world: int = 2,
    seed: int = 0,
    *,
    lr: float | None = None,
    clipping: bool = False,
    **options: Any,
) -> Update:
    """`measure_update` in `world` new processes, with the ranks and errors of `xray_ddp`.

    Replicas whose weights change differently fail every check.
    """
    __tracebackhide__ = True
    job = Job.checked("measure_ddp_update", step, lengths, world, seed=seed, **options)
    return Update(measure_one_update(_updating(job, lr, clipping)))


def measure_epoch(
    loop: Step,
    lengths: Iterable[int] | None = None,
    seed: int = 0,
    *,
    lr: float | None = None,
    clipping: bool = False,
    world: int | None = None,
    **options: Any,
) -> Epoch:
    """`measure_update` for a loop that makes any number of updates.

    The probe's weights are put back before each forward pass, so each update is read on its own.
    With `world`, the loop runs on that many new ranks, as in `xray_ddp`.
    """
    __tracebackhide__ = True
    lengths = _core.default_epoch_lengths() if lengths is None else lengths
    job = Job.checked("measure_epoch", loop, lengths, world, seed=seed, **options)
    return Epoch(measure_all_updates(_updating(job, lr, clipping)))
