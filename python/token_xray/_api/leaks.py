"""Checks a step or a Trainer for leaks between sequences, from the future and into padding."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import transformers

from token_xray import _core
from token_xray._probes.leak_probe import LiveProbe, default_config, live_probe
from token_xray._results.leak_report import LeakReport
from token_xray._support.arguments import integers
from token_xray._support.options import Options, precision
from token_xray._support.process_state import undisturbed
from token_xray._trainers.model_copy import base_model, copy_patches
from token_xray._trainers.replay_arguments import Changes
from token_xray._trials.leak_trial import LeakTaps

_OPERATION = "leaks"
_ABOUT_LEAKS = ("documents_attend", "attending_groups", "token_map")
_ABOUT_ROWS = ("adds_bos", "adds_eos", "ends_with_eos", "bos_id", "eos_id")
_ABOUT_PROBE = ("seed", "dtype", "autocast", "device")


def _request(given: dict[str, Any]) -> _core.LeakRequest:
    known = (*_ABOUT_LEAKS, *_ABOUT_ROWS, *_ABOUT_PROBE)
    request = _core.LeakRequest()
    for name, value in given.items():
        if name not in known:
            raise TypeError(f"{_OPERATION}: {name!r} is no option. Use {', '.join(known)}.")
        if name == "attending_groups":
            request.attending_groups = [
                integers(_OPERATION, f"{name}[{i}]", group) for i, group in enumerate(value)
            ]
        elif name.endswith("_id"):
            setattr(request, name, integers(_OPERATION, name, [value])[0])
        elif name not in _ABOUT_PROBE:
            if not isinstance(value, bool):
                raise TypeError(f"{_OPERATION}: {name} must be True or False, but is {value!r}.")
            setattr(request, name, value)
    return request


def _probe(recorder: _core.LeakRecorder, options: Options) -> LiveProbe:
    """Call it inside `undisturbed()`."""
    precision(options.stored)
    source = default_config() if options.config is None else base_model(options.config)
    if isinstance(source, str | os.PathLike):
        source = transformers.AutoConfig.from_pretrained(source)
    probe = live_probe(_OPERATION, source, recorder.vocab, options.seed)
    probe.model.to(options.device, options.stored)
    if options.autocast is not None:
        autocast = torch.autocast(torch.device(options.device).type, options.autocast)
        probe.model.forward = autocast(probe.model.forward)
    if options.config is not None:
        recorder.note(f"The probe is a shrunk {type(probe.model).__name__}.")
    kernel = getattr(source, "config", source)._attn_implementation
    if kernel == "flex_attention":
        # It is given the mask that the plain kernels are given.
        recorder.add_blind_spot(f"faults of {kernel}, which a plain kernel replaced")
    elif kernel not in (None, "eager", "sdpa"):
        recorder.replace_kernel(kernel)
    return probe


def _of_step(step: Any, lengths: Any, request: _core.LeakRequest, options: Options) -> LeakReport:
    __tracebackhide__ = True
    given = _core.default_lengths() if lengths is None else lengths
    request.lengths = integers(_OPERATION, "lengths", given)
    recorder, changes = _core.LeakRecorder(_OPERATION, request), Changes()
    with undisturbed():
        probe = _probe(recorder, options)
        if isinstance(original := base_model(options.config), transformers.PreTrainedModel):
            copy_patches(original, probe.model, changes)
    for spot in changes.unchecked:
        recorder.add_blind_spot(spot)
    return LeakTaps(recorder, probe).run(lambda: step(probe.model, recorder.sequences))


@dataclass
class _MirroredBatch:
    """A leak check's ids, in the place of a batch of tracer ids."""

    recorder: _core.LeakRecorder
    sequences: list[list[int]]
    vocab: int
    targets: list[int]


def _mirrored(layout: _core.Layout, declared: _core.LeakRequest, chosen: bool) -> _MirroredBatch:
    """A layout includes the tokens that the collator adds, and a request does not."""
    first, last = int(layout.adds_first), int(layout.adds_last)
    request, slots, kept, start = _core.LeakRequest(declared), layout.slots, [], 0
    for length in layout.lengths:
        kept += slots[start + first : start + length - last]
        start += length
    request.lengths, request.slots = [n - first - last for n in layout.lengths], kept
    request.reserved, request.pad_id = layout.reserved, layout.pad_id
    if first:
        request.adds_bos, request.bos_id = True, slots[0]
    if last:
        request.adds_eos, request.eos_id = True, slots[-1]
    # An update of one sequence can still leak from its future and into padding.
    request.documents_attend |= len(layout.lengths) == 1 and not chosen
    recorder = _core.LeakRecorder(_OPERATION, request)
    return _MirroredBatch(
        recorder, recorder.sequences, recorder.vocab, [n - 1 for n in layout.lengths]
    )


def _require_replayable(trainer: Any, given: dict[str, Any], config: Any) -> None:
    from token_xray._trainers.replay import WAY_ROUND

    for name in filter(given.__contains__, (*_ABOUT_ROWS, "autocast", "device")):
        raise TypeError(
            f"{_OPERATION}: {name} is no option here, because the trainer's own rows and arguments "
            f"decide it. {WAY_ROUND}"
        )
    names = [c.__name__ for c in type(trainer).__mro__ if c.__module__.startswith("trl.")]
    if names and names[0] != "SFTTrainer":
        raise TypeError(
            f"{_OPERATION}: of TRL's trainers only SFTTrainer is replayed, not {names[0]}. "
            f"{WAY_ROUND}"
        )
    model = base_model(trainer.model)
    if config is None and not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"{_OPERATION}: the trainer's {type(model).__name__} is no transformers model, so it "
            f"cannot be shrunk. {WAY_ROUND}"
        )


def _of_trainer(
    trainer: Any, lengths: Any, request: _core.LeakRequest, options: Options
) -> LeakReport:
    __tracebackhide__ = True
    from token_xray._trainers.replay import rebuilt, train_one_update
    from token_xray._trainers.tracer_rows import Mirroring, batch_checker

    if options.config is None:
        options = replace(options, config=trainer.model)
    if trainer.args.world_size > 1:
        options = replace(options, device=trainer.args.device)
    changes, chosen = Changes(), lengths is not None and not isinstance(lengths, str)
    with undisturbed():
        mirroring = Mirroring(_OPERATION, trainer, changes)
        mirror = mirroring.mirror(lengths, options, lambda rows: _mirrored(rows, request, chosen))
        recorder = mirror.batch.recorder
        probe = _probe(recorder, options)
        with rebuilt(_OPERATION, trainer, probe.model, mirror.rows, changes) as copy:
            joined = "documents that the dataset joined without seq_lengths or position_ids"
            for spot in (*changes.unchecked, joined):
                recorder.add_blind_spot(spot)
            with mirror.special if mirror.special.moved else nullcontext():
                taps = LeakTaps(recorder, probe)
                return taps.run(lambda: train_one_update(_OPERATION, copy, batch_checker(mirror)))


def leaks(
    step: Any,
    lengths: Iterable[int] | Literal["dataset"] | None = None,
    config: Any = None,
    **options: Any,
) -> LeakReport:
    """Runs `step(model, sequences)` once, and follows each sequence's gradient back to the tokens.

    `model` is a small Llama with ordinary weights, or a shrunk copy of `config`: a config, a model
    or the name of one. In place of a step, a configured Trainer is replayed for one update on its
    own architecture, as in `xray_trainer`.

    `documents_attend=True` declares that sequences are meant to see those before them in their
    row, and `attending_groups` declares it within each group. `token_map=True` also measures token
    by token. `adds_bos`, `adds_eos`, `ends_with_eos`, `bos_id`, `eos_id`, `seed`, `dtype`,
    `autocast` and `device` are those of `xray`.
    """
    __tracebackhide__ = True
    request = _request(options)
    about_probe = {name: options[name] for name in _ABOUT_PROBE if name in options}
    declared = Options.of(_OPERATION, config=config, **about_probe)
    if callable(step):
        return _of_step(step, lengths, request, declared)
    if not isinstance(step, transformers.Trainer):
        raise TypeError(
            f"{_OPERATION}: the first argument must be a function of (model, sequences) or a "
            f"transformers Trainer, but is a {type(step).__name__}."
        )
    _require_replayable(step, options, config)
    return _of_trainer(step, lengths, request, declared)
