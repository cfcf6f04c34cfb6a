"""The options of a measurement, as a trainer's own model and arguments decide them."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from token_xray._support.options import Options
from token_xray._trainers.model_copy import base_model
from token_xray._trainers.replay import WAY_ROUND
from token_xray._trainers.replay_arguments import Changes

OPERATION = "xray_trainer"
_READ_FROM_ROWS = ("adds_bos", "adds_eos", "ends_with_eos", "bos_id", "eos_id", "boundary_targets")


def replay_options(operation: str, trainer: Any, given: dict[str, Any]) -> Options:
    """The given options, with the trainer's architecture and device. Every replay starts here."""
    for name in filter(given.__contains__, (*_READ_FROM_ROWS, "autocast")):
        raise TypeError(
            f"{operation}: {name} is no option here, because the trainer's own rows and arguments "
            f"decide it. {WAY_ROUND}"
        )
    options, model = Options.of(operation, **given), base_model(trainer.model)
    if options.config is None:
        if not isinstance(model, transformers.PreTrainedModel):
            raise TypeError(
                f"{operation}: the trainer's {type(model).__name__} is no transformers model, so "
                f"it cannot be shrunk. {WAY_ROUND}"
            )
        options = replace(options, config=model)
    return replace(options, device=trainer.args.device) if trainer.args.world_size > 1 else options


def trainer_options(trainer: Any, changes: Changes, given: dict[str, Any]) -> Options:
    """For reading weights, which also takes the trainer's dtype and label smoothing."""
    options, model = replay_options(OPERATION, trainer, given), base_model(trainer.model)
    if given.get("config") is None:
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
    return options
