"""Checks a step or a Trainer for leaks between sequences, from the future and into padding."""

import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
import transformers

from token_xray import _core
from token_xray._probes.leak_probe import LeakProbe, default_config, leak_probe
from token_xray._ranks.launch import run_on_ranks
from token_xray._results.leak_report import LeakReport
from token_xray._support.arguments import integers
from token_xray._support.options import Options, precision
from token_xray._support.process_state import undisturbed
from token_xray._trainers.model_copy import base_model, copy_patches
from token_xray._trainers.replay_arguments import Changes
from token_xray._trials.leak_trial import LeakTrial

_OPERATION = "leaks"
_ABOUT_LEAKS = ("documents_attend", "attending_groups", "token_map")
_ABOUT_ROWS = ("adds_bos", "adds_eos", "ends_with_eos", "bos_id", "eos_id")
_ABOUT_PROBE = ("seed", "dtype", "autocast", "device", "timeout")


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


def _probe(recorder: _core.LeakRecorder, options: Options) -> LeakProbe:
    """Builds the probe, and records what it replaces. Call it inside `undisturbed()`."""
    precision(options.stored)
    source = default_config() if options.config is None else base_model(options.config)
    if isinstance(source, str | os.PathLike):
        source = transformers.AutoConfig.from_pretrained(source)
    probe = leak_probe(_OPERATION, source, recorder.vocab, options.seed)
    probe.model.to(options.device, options.stored)
    if options.autocast is not None:
        autocast = torch.autocast(torch.device(options.device).type, options.autocast)
        probe.model.forward = autocast(probe.model.forward)
    if options.config is not None:
        recorder.note(f"The probe is a shrunk {type(probe.model).__name__}.")
    kernel = getattr(source, "config", source)._attn_implementation
    if kernel == "flex_attention":
        # Flex attention gets the same mask as the plain kernels, so their leaks are its leaks too.
        recorder.add_blind_spot(f"faults of {kernel}, which a plain kernel replaced")
    elif kernel not in (None, "eager", "sdpa"):
        recorder.replace_kernel(kernel)
    return probe


def _report(recorder: _core.LeakRecorder) -> LeakReport:
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    return LeakReport(recorder.finish(versions))


def _step_recorder(lengths: list[int], given: dict[str, Any]) -> _core.LeakRecorder:
    request = _request(given)
    request.lengths = lengths
    return _core.LeakRecorder(_OPERATION, request)


def _run_step(
    step: Callable[..., object], new_recorder: Callable[[], _core.LeakRecorder], options: Options
) -> _core.LeakRecorder:
    __tracebackhide__ = True
    recorder, changes = new_recorder(), Changes()
    with undisturbed():
        probe = _probe(recorder, options)
        if isinstance(original := base_model(options.config), transformers.PreTrainedModel):
            copy_patches(original, probe.model, changes)
    LeakTrial(recorder, probe).run(
        lambda: step(probe.model, recorder.sequences), changes.could_leak
    )
    return recorder


def _of_step(
    step: Callable[..., object],
    new_recorder: Callable[[], _core.LeakRecorder],
    options: Options,
    world: int | None,
) -> LeakReport:
    __tracebackhide__ = True
    run = partial(_run_step, step, new_recorder, options)
    if world is None:
        return _report(run())
    [world] = integers(_OPERATION, "[world]", [world])
    whole = new_recorder()
    whole.merge_ranks(
        run_on_ranks(_OPERATION, lambda: run().rank_part(), world, options.timeout, __name__)
    )
    return _report(whole)


def _recorder(
    layout: _core.Layout, declared: _core.LeakRequest, lengths_given: bool
) -> _core.LeakRecorder:
    """For a trainer's rows. A layout has the tokens that the collator adds; a request does not."""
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
    request.documents_attend |= len(layout.lengths) == 1 and not lengths_given
    return _core.LeakRecorder(_OPERATION, request)


def _of_trainer(
    trainer: transformers.Trainer,
    lengths: Iterable[int] | str | None,
    request: _core.LeakRequest,
    given: dict[str, Any],
) -> LeakReport:
    __tracebackhide__ = True
    from token_xray._trainers.replay import WAY_ROUND, rebuilt, train_one_update
    from token_xray._trainers.tracer_rows import RowTemplates, batch_checker
    from token_xray._trainers.trainer_options import replay_options

    names = [c.__name__ for c in type(trainer).__mro__ if c.__module__.startswith("trl.")]
    if names and names[0] != "SFTTrainer":
        raise TypeError(
            f"{_OPERATION}: of TRL's trainers only SFTTrainer is replayed, not {names[0]}. "
            f"{WAY_ROUND}"
        )
    options = replay_options(_OPERATION, trainer, given)
    changes, lengths_given = Changes(), lengths is not None and not isinstance(lengths, str)
    request.every_cut = lengths is None
    with undisturbed():
        templates = RowTemplates(_OPERATION, trainer, changes)
        traced = templates.traced(
            lengths, options, lambda layout: _recorder(layout, request, lengths_given)
        )
        probe = _probe(traced.batch, options)
        if templates.may_join_documents() and not request.documents_attend:
            changes.could_leak.append(
                "documents that the dataset joined without seq_lengths or position_ids"
            )
        with (
            rebuilt(_OPERATION, trainer, probe.model, traced.rows, changes) as copy,
            traced.special if traced.special.moved else nullcontext(),
        ):
            LeakTrial(traced.batch, probe).run(
                lambda: train_one_update(_OPERATION, copy, batch_checker(traced)),
                changes.could_leak,
            )
    return _report(traced.batch)


def leaks(
    step: Any,
    lengths: Iterable[int] | Literal["dataset"] | None = None,
    config: Any = None,
    *,
    world: int | None = None,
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

    With `world`, a step runs on that many new ranks, under the `timeout`, as in `xray_ddp`. A leak
    on any rank is a leak.
    """
    __tracebackhide__ = True
    request = _request(options)
    # Each rank makes its own request from the options, which therefore must hold no iterator.
    options["attending_groups"] = request.attending_groups
    given = {name: value for name, value in options.items() if name not in _ABOUT_LEAKS}
    given["config"] = config
    if callable(step):
        listed = _core.default_lengths() if lengths is None else lengths
        new_recorder = partial(_step_recorder, integers(_OPERATION, "lengths", listed), options)
        return _of_step(step, new_recorder, Options.of(_OPERATION, **given), world)
    if not isinstance(step, transformers.Trainer):
        raise TypeError(
            f"{_OPERATION}: the first argument must be a function of (model, sequences) or a "
            f"transformers Trainer, but is a {type(step).__name__}."
        )
    if world is not None:
        raise TypeError(
            f"{_OPERATION}: a Trainer cannot be sent to other ranks. Leave out `world`, or build "
            "the Trainer inside a step."
        )
    return _of_trainer(step, lengths, request, given)
