"""Measures one update of a configured transformers Trainer."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from typing import Any, Literal

import torch
import transformers

from token_xray._results.report import Report
from token_xray._support.options import Options
from token_xray._support.process_state import undisturbed
from token_xray._trainers.model_copy import base_model
from token_xray._trainers.replay import rebuilt, train_one_update
from token_xray._trainers.replay_arguments import Changes
from token_xray._trainers.tracer_rows import Mirroring, batch_checker
from token_xray._trials.trial import Trial

_OPERATION = "xray_trainer"
_READ_FROM_ROWS = ("adds_bos", "adds_eos", "ends_with_eos", "bos_id", "eos_id", "boundary_targets")
# TRL's trainers whose loss is no cross-entropy, and the functions that replay them.
_OWN_REPLAYS = {"DPOTrainer": "dpo.replay", "GRPOTrainer": "grpo.replay"}


def _own_replay(trainer: Any) -> Callable[..., Report] | None:
    names = [c.__name__ for c in type(trainer).__mro__ if c.__module__.startswith("trl.")]
    for name in filter(_OWN_REPLAYS.__contains__, names):
        module, function = _OWN_REPLAYS[name].split(".")
        return getattr(import_module(f"token_xray._trainers.{module}"), function)
    if names and names[0] != "SFTTrainer":
        raise TypeError(
            f"{_OPERATION}: the objective of TRL's {names[0]} is unknown; those of "
            f"{', '.join(['SFTTrainer', *_OWN_REPLAYS])} are known. Give xray a step that builds "
            "the trainer, and compare the report with your own weights."
        )
    return None


def trainer_options(trainer: Any, changes: Changes, given: dict[str, Any]) -> Options:
    for name in filter(given.__contains__, (*_READ_FROM_ROWS, "autocast")):
        raise TypeError(
            f"{_OPERATION}: {name} is no option here, because the trainer's own rows and arguments "
            "decide it. To declare it, give xray a step that builds the trainer."
        )
    options = Options.of(_OPERATION, **given)
    model = base_model(trainer.model)
    if options.config is None:
        if not isinstance(model, transformers.PreTrainedModel):
            raise TypeError(
                f"{_OPERATION}: the trainer's {type(model).__name__} is no transformers model, so "
                "it cannot be shrunk. Give xray a step that wraps the model it is given in the "
                "same way and builds the trainer."
            )
        options = replace(options, config=model)
        attention = model.config._attn_implementation
        if attention not in (None, "eager", "sdpa"):
            changes.add(f"Changed attn_implementation from {attention!r} to the default")
        if getattr(model.config, "quantization_config", None) is not None:
            changes.add("Left out the quantization")
    if options.dtype is None:
        dtype = next((p.dtype for p in trainer.model.parameters() if p.requires_grad), None)
        if dtype == torch.float16:
            changes.add("Changed the weights from float16 to float32", "underflow in float16")
        options = replace(options, dtype=dtype if dtype == torch.bfloat16 else torch.float32)
    if getattr(trainer.args, "loss_type", None) == "dft":
        changes.notes.append("loss_type='dft' is meant to weigh each token by its probability.")
    if "label_smoothing" not in given:
        options = replace(options, label_smoothing=trainer.args.label_smoothing_factor)
    return replace(options, device=trainer.args.device) if trainer.args.world_size > 1 else options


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
            f"{_OPERATION}: the first argument must be a transformers Trainer, but is a "
            f"{type(trainer).__name__}. For a loop of your own, call xray."
        )
    if replay := _own_replay(trainer):
        return replay(trainer, lengths, seed, **options)
    changes = Changes()
    with undisturbed():
        declared = trainer_options(trainer, changes, {"seed": seed, **options})
        mirror = Mirroring(_OPERATION, trainer, changes).mirror(lengths, declared)
        trial = Trial(_OPERATION, mirror.batch, declared)
        with rebuilt(_OPERATION, trainer, trial.model, mirror.rows, changes) as copy:
            trial.probe.notes += changes.notes
            trial.probe.blind_spots += changes.unchecked
            with mirror.special if mirror.special.moved else nullcontext():
                trial.run(lambda: train_one_update(_OPERATION, copy, batch_checker(mirror)))
    return trial.report()
