"""Runs a step out of memory at every point, and checks the weights after each recovery."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from token_xray import _core
from token_xray._ranks.peers import among_ranks
from token_xray._results.report import (
    Intended,
    Report,
    as_objective,
    raise_failure,
    warn_of_lengths,
)
from token_xray._support.arguments import integers
from token_xray._trials.measurements import Job, Step
from token_xray._trials.oom_trial import FaultyTrial


class OomReport:
    """How a step fared in an out-of-memory sweep."""

    def __init__(self, core: _core.OomReport) -> None:
        self._core = core
        self.passed: bool = core.passed
        #: "pass", "fail" or "no reading".
        self.outcome = core.outcome
        #: Each has `id`, `text` and `fix`. The main cause comes first.
        self.causes = core.causes
        #: The first fault that the step did not survive: `kind`, `value` and `description`.
        self.first_break = core.first_break
        #: The weights of the last run that reached its end.
        self.report = None if core.report is None else Report(core.report)
        #: The runs that ended with the intended weights, and those that threw at one sequence.
        self.recovered: int = core.recovered
        self.gave_up: int = core.gave_up
        self.blind_spots: list[str] = core.blind_spots
        self.message: str = core.message

    def assert_survives_oom(self) -> None:
        """Raises AssertionError unless every run that recovered gave the intended weights."""
        __tracebackhide__ = True
        if not self.passed:
            raise_failure(self.message, lambda: _core.oom_panel(self._core))
        warn_of_lengths(_core.hidden_by_lengths(self._core))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return str(self._core)

    def __str__(self) -> str:
        return self.message


@contextmanager
def _quick_collections() -> Iterator[None]:
    """Recoveries call gc.collect(), which would visit every imported library after every fault."""
    if gc.get_freeze_count() > 0:
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def sweep_oom(
    step: Step,
    lengths: Iterable[int] | None = None,
    seed: int = 0,
    *,
    intended: Intended | None = None,
    stride: int = 1,
    byte_caps: bool = True,
    max_retries: int = _core.MAX_RETRIES,
    **options: Any,
) -> OomReport:
    """Runs `step(model, sequences)` once as it is, once for each allocation of its forward and
    backward passes with that allocation raising torch.OutOfMemoryError, and then under byte caps.

    Every run has a new probe, and the step must begin each in the same way. `intended` is as in
    `Report.assert_weights`, and defaults to the token mean. `stride` fails only every n-th
    allocation. More than `max_retries` faults in one run, beyond two for each sequence, are a retry
    that never ends. The other options are those of `xray`.

    A sweep in which no fault fired raises ValueError.
    """
    __tracebackhide__ = True
    operation = "sweep_oom"
    job = Job.checked(operation, step, lengths, None, seed=seed, **options)
    if among_ranks():
        raise ValueError(
            f"{operation}: a Python sweep covers one process, but this one has a process group of "
            "several ranks. Run it without torchrun, or use sweep_oom_ddp in C++."
        )
    layout = job.layout()
    stride, max_retries = integers(operation, "[stride, max_retries]", [stride, max_retries])

    def run(injector: _core.Injector) -> _core.Report | str:
        __tracebackhide__ = True
        trial = FaultyTrial(operation, layout, job.options, injector)
        try:
            trial.run_with_faults(step)
        except Exception as error:
            if injector.faults == 0:
                raise
            return f"{type(error).__name__}: {error}"
        return trial.report()._core

    objective = None if intended is None else as_objective(operation, intended)
    with _quick_collections():
        return OomReport(
            _core.sweep_faults(operation, run, objective, stride, bool(byte_caps), max_retries)
        )


def assert_survives_oom(
    step: Step, lengths: Iterable[int] | None = None, seed: int = 0, **options: Any
) -> OomReport:
    """`sweep_oom`, which raises AssertionError at the first fault that is not survived."""
    __tracebackhide__ = True
    sweep = sweep_oom(step, lengths, seed, **options)
    sweep.assert_survives_oom()
    return sweep
