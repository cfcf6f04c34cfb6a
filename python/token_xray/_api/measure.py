"""Measures a step or a loop that the user writes."""

from collections.abc import Callable, Iterable
from typing import Any

from token_xray import _core
from token_xray._results.report import Report
from token_xray._support.options import Options
from token_xray._trials.trial import Trial

Step = Callable[[Any, list[list[int]]], object]


def _run(operation: str, step: Step, lengths: Iterable[int] | None, **given: Any) -> Trial:
    __tracebackhide__ = True
    if not callable(step):
        raise TypeError(
            f"{operation}: the first argument must be a function of (model, sequences), but is a "
            f"{type(step).__name__}. To replay a Trainer, call xray_trainer."
        )
    options = Options.of(operation, **given)
    trial = Trial(operation, options.layout(operation, lengths), options)
    trial.run(lambda: step(trial.model, trial.batch.sequences))
    return trial


def xray(step: Step, lengths: Iterable[int] | None = None, seed: int = 0, **options: Any) -> Report:
    """Runs `step(model, sequences)` once on a probe, and reads each token's weight.

    `model` is a transformers causal LM, and `sequences` are lists of ids with these `lengths`. The
    step may stop after backward or make one optimizer step; several updates fail every check.

    The options declare what the step is meant to do besides plain cross-entropy (`prompts`,
    `adds_bos`, `adds_eos`, `ends_with_eos`, `bos_id`, `eos_id`, `boundary_targets`, `temperature`,
    `soft_cap`, `label_smoothing`, `z_loss`), and how to build the probe (`config`, `dtype`,
    `autocast`, `device`, `tolerance`).
    """
    __tracebackhide__ = True
    return _run("xray", step, lengths, seed=seed, **options).report()


def xray_updates(
    loop: Step, lengths: Iterable[int] | None = None, seed: int = 0, **options: Any
) -> list[Report]:
    """Runs `loop(model, sequences)` and returns one report per optimizer step.

    Each report has a row for every sequence, with zeros for those outside its update. Among
    several updates, a mean is over the sequences that the model saw since the previous one. A
    gradient that no optimizer step follows fails the last report. The options are those of `xray`.
    """
    __tracebackhide__ = True
    trial = _run("xray_updates", loop, lengths, seed=seed, **options)
    if not trial.updates:
        raise ValueError(
            "xray_updates: the loop made no step of a torch.optim optimizer that holds the "
            "probe's embedding. For a step that ends after backward, call xray."
        )
    if trial.unapplied:
        trial.updates[-1].reading.findings += [_core.gradient_never_applied()]
    reports = [trial.report(update) for update in trial.updates]
    for report in reports:
        seen = {i for passes in report.split for sequences in passes for i in sequences}
        if len(reports) > 1 and any(report.targets[i] for i in seen):
            report._members = sorted(seen)
    return reports
