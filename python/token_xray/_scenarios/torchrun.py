"""The transformers Trainer on two ranks under torchrun."""

import contextlib
import functools
import inspect
import json
import os
import sys
from typing import Any

import token_xray
from token_xray import _core
from token_xray._probes.word_tokenizer import tokenizer
from token_xray._scenarios import Scenario, Skip
from token_xray._scenarios._parts import LENGTHS, one_update, token_mean_panel, train

_WORLD = 2
_SWITCH = "average_tokens_across_devices"
_SECONDS = 600
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; import {0}; {0}.on_rank()"

# By name, the lengths and the training arguments.
_RUNS: dict[str, tuple[list[int], dict[str, Any]]] = {
    "token-mean": (LENGTHS, {_SWITCH: True}),
    "per-rank-mean": (LENGTHS, {_SWITCH: False}),
    "padding": (LENGTHS[:7], {_SWITCH: True}),
    "fsdp": (LENGTHS, {_SWITCH: True, "fsdp": "full_shard"}),
}


def _step(model: Any, sequences: list[list[int]], arguments: dict[str, Any]) -> None:
    import transformers

    rows = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in sequences]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(model.config.vocab_size))
    with one_update(size=2, steps=2) as settings:
        args = transformers.TrainingArguments(**settings, **arguments)
        train(transformers.Trainer(model, args, collator, rows))


def on_rank() -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    with contextlib.redirect_stdout(sys.stderr):
        reports = {
            name: token_xray.xray(functools.partial(_step, arguments=arguments), lengths).to_json()
            for name, (lengths, arguments) in _RUNS.items()
        }
    if dist.get_rank() == 0:
        print(json.dumps(reports))
    dist.destroy_process_group()


@functools.cache
def _reports() -> dict[str, str]:
    """Starting the ranks takes far longer than a run, so one launch makes them all."""
    from transformers import TrainingArguments

    from token_xray._ranks.torchrun import torchrun

    if _SWITCH not in inspect.signature(TrainingArguments).parameters:
        raise Skip(f"this transformers has no {_SWITCH}")
    command = [sys.executable, "-c", _PROGRAM.format(__name__), *map(os.fspath, sys.path)]
    return dict(json.loads(torchrun(_WORLD, command, _SECONDS).splitlines()[-1]))


def _panel(name: str) -> _core.Panel:
    report = token_xray.Report.from_json(_reports()[name])
    if name == "per-rank-mean":
        panel = token_mean_panel(report, name, _core.per_rank_mean(report.targets, report.split))
    elif name == "padding":
        copies = _core.copies(report.split, len(report.targets))
        weights = _core.with_multiplicity(report.targets, copies)
        panel = token_mean_panel(report, "repeated-sequences", weights)
    else:
        panel = token_mean_panel(report)
    if name == "fsdp":
        panel.summary += f"; ran as {report.notes[-1].partition('under ')[2].rstrip('.')}"
    return panel


SCENARIOS = [
    Scenario(
        f"torchrun-{name}",
        f"Trainer on {_WORLD} ranks, {title}",
        functools.partial(_panel, name),
        ("accelerate",),
    )
    for name, title in (
        ("token-mean", f"{_SWITCH} on"),
        ("per-rank-mean", f"{_SWITCH} off"),
        ("padding", "7 samples, so that one is repeated"),
        ("fsdp", "fsdp= on the CPU"),
    )
]
