"""Updates as the probe's weights show them, beside the gradients that they were made from."""

from collections.abc import Iterable
from functools import partial
from numbers import Real
from typing import Any

from token_xray import _core
from token_xray._api.measure import Step
from token_xray._ranks.launch import run_on_ranks
from token_xray._ranks.peers import among_ranks
from token_xray._results.report import Report, as_objective, raise_failure
from token_xray._support.arguments import integers
from token_xray._support.options import Options
from token_xray._trials.update_trial import UpdateTrial


def _require(checked: _core.Checked) -> Any:
    __tracebackhide__ = True
    if not checked.verdict.passed:
        raise_failure(checked.verdict.message, lambda: _core.update_panel(checked))
    return checked.verdict


class _Printable:
    _core: Any

    def __repr__(self) -> str:
        return str(self._core)

    def __str__(self) -> str:
        return f"{self!r}\n{self._core.table().rstrip()}"


class Update(_Printable):
    """One change of the probe's weights. Its reports have one row for each of `sequences`.

    Verdicts are those of a Report, and also have `enters`: "gradient", "update" or None.
    """

    def __init__(self, core: _core.Update) -> None:
        self._core = core
        #: The sequences that the update was made for, as indices into the loop's sequences.
        self.sequences: list[int] = core.sequences
        #: What the optimizer was handed or, if it was not seen, the sum of the backward passes.
        self.gradient = Report(core.gradient)
        self.optimizer_seen: bool = core.optimizer_seen
        #: The change in the weights, divided by the learning rate.
        self.applied = Report(core.applied)

    def check_update(self, intended: Any = None, tol: float | None = None) -> Any:
        """The change in the weights is a token mean, or has the `intended` weights."""
        return self._checked(intended, tol).verdict

    def assert_update(self, intended: Any = None, tol: float | None = None) -> Any:
        __tracebackhide__ = True
        return _require(self._checked(intended, tol))

    def table(self) -> str:
        """w·N in the gradient and in the update, by sequence."""
        return self._core.table()

    def _checked(self, intended: Any, tol: float | None) -> _core.Checked:
        objective = None if intended is None else as_objective("check_update", intended)
        return _core.checked_update(self._core, objective, tol)


class Epoch(_Printable):
    """All updates of a loop."""

    def __init__(self, core: _core.Epoch) -> None:
        self._core = core
        self.updates = [Update(update) for update in core.updates]
        #: How often each sequence moved the weights: 0 for one without targets.
        self.times_trained: list[int] = core.times_trained

    def check_trained_once(self, epochs: int = 1) -> Any:
        """Every sequence with targets is trained once in each pass over the data."""
        return self._coverage(epochs).verdict

    def check_epoch(self, epochs: int = 1, tol: float | None = None) -> Any:
        """The same, and every update is a token mean over its own sequences."""
        return self._checked(epochs, tol).verdict

    def assert_trained_once(self, epochs: int = 1) -> Any:
        __tracebackhide__ = True
        return _require(self._coverage(epochs))

    def assert_epoch(self, epochs: int = 1, tol: float | None = None) -> Any:
        __tracebackhide__ = True
        return _require(self._checked(epochs, tol))

    def table(self) -> str:
        """One line per update; of a long epoch, the first and the last ones."""
        return self._core.table()

    def _coverage(self, epochs: int) -> _core.Checked:
        return _core.checked_coverage(
            self._core, *integers("check_trained_once", "[epochs]", [epochs])
        )

    def _checked(self, epochs: int, tol: float | None) -> _core.Checked:
        return _core.checked_epoch(self._core, *integers("check_epoch", "[epochs]", [epochs]), tol)


def _updating(operation: str, loop: Step, lr: float | None, clipping: bool) -> _core.LoopOptions:
    if not callable(loop):
        raise TypeError(
            f"{operation}: the first argument must be a function of (model, sequences), but is a "
            f"{type(loop).__name__}."
        )
    if lr is not None and not isinstance(lr, Real):
        raise TypeError(f"{operation}: lr must be a number, but is {lr!r}.")
    updating = _core.LoopOptions(None if lr is None else float(lr), bool(clipping))
    _core.require_loop_options(operation, updating)
    return updating


def _require_one_process() -> None:
    if among_ranks():
        raise ValueError(
            "measure_epoch: an epoch is read in one process, but this one has a process group of "
            "several ranks. Run it without torchrun, or call measure_update."
        )


def _on_rank(
    step: Step, lengths: list[int] | None, lr: float | None, clipping: bool, options: Options
) -> str:
    updating = _core.LoopOptions(lr, clipping)
    trial = UpdateTrial("measure_ddp_update", lengths, options, updating, one_update=True)
    trial.peers.supervised = True
    trial.run(lambda: step(trial.model, trial.batch.sequences))
    return _core.update_part(trial.update(), trial.batch)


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
    updates them by hand or through a copy must give it as `lr`. `clipping` makes the gradient so
    large that clipping acts, and judges the weights up to a common factor. The other options are
    those of `xray`. Under torchrun, every rank gets the update of all ranks together.
    """
    __tracebackhide__ = True
    operation = "measure_update"
    updating = _updating(operation, step, lr, clipping)
    declared = Options.of(operation, seed=seed, **options)
    trial = UpdateTrial(operation, lengths, declared, updating, one_update=True)
    trial.run(lambda: step(trial.model, trial.batch.sequences))
    update = trial.update()
    parts = trial.peers.gathered(lambda: _core.update_part(update, trial.batch))
    return Update(_core.merge_updates(operation, parts) if parts else update)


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
    operation = "measure_ddp_update"
    updating = _updating(operation, step, lr, clipping)
    declared = Options.of(operation, seed=seed, **options)
    (world,) = integers(operation, "[world]", [world])
    given = None if lengths is None else integers(operation, "lengths", lengths)
    declared.layout(operation, given)
    declared.loss(operation)
    work = partial(_on_rank, step, given, updating.lr, updating.clipping, declared)
    parts = run_on_ranks(operation, work, world, declared.timeout)
    return Update(_core.merge_updates(operation, parts))


def measure_epoch(
    loop: Step,
    lengths: Iterable[int] | None = None,
    seed: int = 0,
    *,
    lr: float | None = None,
    clipping: bool = False,
    **options: Any,
) -> Epoch:
    """`measure_update` for a loop that makes any number of updates.

    The probe's weights are put back before each forward pass, so each update is read on its own.
    """
    __tracebackhide__ = True
    operation = "measure_epoch"
    updating = _updating(operation, loop, lr, clipping)
    declared = Options.of(operation, seed=seed, **options)
    _require_one_process()
    trial = UpdateTrial(operation, lengths, declared, updating, one_update=False)
    trial.run(lambda: loop(trial.model, trial.batch.sequences))
    # The loop may have started a process group itself.
    _require_one_process()
    return Epoch(trial.epoch())
