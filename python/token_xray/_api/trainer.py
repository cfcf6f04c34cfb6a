"""Measures one update of a configured transformers Trainer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from importlib import import_module
from typing import Any, Literal

import transformers

from token_xray import _core
from token_xray._results.report import Report
from token_xray._support.process_state import undisturbed
from token_xray._trainers.replay import rebuilt, train_one_update
from token_xray._trainers.replay_arguments import Changes
from token_xray._trainers.tracer_rows import RowTemplates, batch_checker
from token_xray._trainers.trainer_options import OPERATION, trainer_options
from token_xray._trials.second_run import with_clipping_judged
from token_xray._trials.trial import Trial

# TRL's trainers whose loss is no cross-entropy, and the modules that replay them.
_OWN_REPLAYS = {
    "DPOTrainer": "token_xray._trainers.dpo",
    "GRPOTrainer": "token_xray._trainers.grpo",
}


def _own_replay(trainer: Any) -> Callable[..., Report] | None:
    names = [c.__name__ for c in type(trainer).__mro__ if c.__module__.startswith("trl.")]
    for name in filter(_OWN_REPLAYS.__contains__, names):
        replay: Callable[..., Report] = import_module(_OWN_REPLAYS[name]).replay
        return replay
    if names and names[0] != "SFTTrainer":
        raise TypeError(
            f"{OPERATION}: the objective of TRL's {names[0]} is unknown; those of "
            f"{', '.join(['SFTTrainer', *_OWN_REPLAYS])} are known. Give xray a step that builds "
            "the trainer, and compare the report with your own weights."
        )
    return None


def _replay(trainer: Any, lengths: Any, seed: int, **options: Any) -> Report:
    __tracebackhide__ = True
    changes = Changes()
    with undisturbed():
        declared = trainer_options(trainer, changes, {"seed": seed, **options})
        traced = RowTemplates(OPERATION, trainer, changes).traced(
            lengths, declared, _core.make_batch
        )
        trial = Trial(OPERATION, traced.batch, declared)
        with rebuilt(OPERATION, trainer, trial.model, traced.rows, changes) as copy:
            trial.probe.notes += changes.notes
            trial.probe.blind_spots += changes.unchecked
            with traced.special if traced.special.moved else nullcontext():
                trial.run(lambda: train_one_update(OPERATION, copy, batch_checker(traced)))
    return trial.report()


def xray_trainer(
    trainer: Any,
    lengths: Iterable[int] | Literal["dataset"] | None = None,
    seed: int = 0,
    **options: Any,
) -> Report:
    """Replays one update of a Trainer on a shrunk copy of its model, and reads each token's weight.

    The replay uses the trainer's own class, arguments, collator and loss function. It leaves the
    trainer as it was, and writes and uploads nothing. `report.notes` lists what it had to change.

    The rows have the form of the dataset's first ones. By default they are short and uneven;
    `lengths="dataset"` keeps their real lengths, and a list gives others. `config` replaces the
    architecture. `temperature`, `soft_cap`, `label_smoothing` and `z_loss` declare a custom loss.

    A DPOTrainer or GRPOTrainer is given planted pairs or scripted completions, and `lengths` are
    those of the completions. `report.assert_weights()` then checks the objective that its config
    names, or another one that is given as `objective`.
    """
    __tracebackhide__ = True
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(
            f"{OPERATION}: the first argument must be a transformers Trainer, but is a "
            f"{type(trainer).__name__}. For a loop of your own, call xray."
        )
    replay = _own_replay(trainer) or _replay
    if isinstance(lengths, Iterator):
        lengths = list(lengths)
    return Report(
        with_clipping_judged(
            lambda size: replay(trainer, lengths, seed, _amplification=size, **options)._core
        )
    )
