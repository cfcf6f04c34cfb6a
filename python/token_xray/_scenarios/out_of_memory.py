"""Loops under Accelerate's find_executable_batch_size, swept with injected faults."""

from functools import partial
from typing import Any

import token_xray
from token_xray import _core
from token_xray._scenarios import Scenario
from token_xray._scenarios._parts import LENGTHS


def _step(model: Any, sequences: list[list[int]], clears: bool, recounts: bool) -> None:
    import torch
    from accelerate.utils import find_executable_batch_size

    targets = sum(len(ids) - 1 for ids in sequences)

    def attempt(batch_size: int) -> None:
        if clears:
            model.zero_grad()
        for start in range(0, len(sequences), batch_size):
            rows = [torch.tensor(ids) for ids in sequences[start : start + batch_size]]
            labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
            loss = model(input_ids=labels.clamp(min=0), labels=labels).loss
            (loss * sum(len(row) - 1 for row in rows) / targets if recounts else loss).backward()

    find_executable_batch_size(attempt, starting_batch_size=len(sequences))()


def _swept(cause: str = "", clears: bool = True, recounts: bool = True) -> _core.Panel:
    # The stride keeps the report quick. The tests fail every allocation.
    step = partial(_step, clears=clears, recounts=recounts)
    sweep = token_xray.sweep_oom(step, LENGTHS, stride=9)
    return _core.oom_panel(sweep._core, _core.Expectation(cause))


SCENARIOS = [
    Scenario(
        "accelerate-oom-replay",
        "find_executable_batch_size around a loop that clears and replays",
        _swept,
        ("accelerate",),
    ),
    Scenario(
        "accelerate-oom-partial-gradients",
        "find_executable_batch_size around a loop without zero_grad",
        partial(_swept, "oom-partial-gradients", clears=False),
        ("accelerate",),
    ),
    Scenario(
        "accelerate-oom-old-normaliser",
        "find_executable_batch_size around the model's mean loss",
        partial(_swept, "oom-old-normaliser", recounts=False),
        ("accelerate",),
    ),
]
