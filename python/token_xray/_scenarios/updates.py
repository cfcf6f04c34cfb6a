"""Whole epochs of the Trainer and of Accelerate, judged by the change in the weights."""

from typing import Any

import token_xray
from token_xray import _core
from token_xray._probes.word_tokenizer import tokenizer
from token_xray._scenarios import Scenario, Skip
from token_xray._scenarios._parts import LENGTHS, one_update, train

# Eight micro-batches of one sequence make two full windows and a short one.
_WINDOW = 3


def _trainer(model: Any, sequences: list[list[int]]) -> None:
    import transformers

    rows = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in sequences]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(model.config.vocab_size))
    with one_update(1, _WINDOW) as settings:
        settings |= {"max_steps": -1, "num_train_epochs": 1, "optim": "sgd"}
        train(
            transformers.Trainer(model, transformers.TrainingArguments(**settings), collator, rows)
        )


def accelerate_epoch(model: Any, sequences: list[list[int]]) -> None:
    import torch
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=_WINDOW)
    loader = torch.utils.data.DataLoader(torch.tensor(sequences))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for ids in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=ids, labels=ids).loss)
            optimizer.step()
            optimizer.zero_grad()


def _trainer_epoch() -> _core.Panel:
    import transformers

    if transformers.__version__.startswith("4."):
        raise Skip("its expected reading is known from transformers 5 on")
    epoch = token_xray.measure_epoch(_trainer, LENGTHS)
    return _core.update_panel(_core.checked_epoch(epoch._result, 1, None), _core.Expectation())


def _accelerate_short_window() -> _core.Panel:
    # Equal lengths make a mean of micro-batch means right, so the short window is the only fault.
    epoch = token_xray.measure_epoch(accelerate_epoch, [5] * 8)
    weights = [[(1 if i < 6 else 2 / _WINDOW) / 32] * 4 for i in range(8)]
    return _core.update_panel(
        _core.checked_epoch(epoch._result, 1, None),
        _core.Expectation("short-window", weights),
        _core.Stage.gradient,
    )


SCENARIOS = [
    Scenario(
        "trainer-epoch",
        "Trainer over an epoch whose last window is short",
        _trainer_epoch,
        ("accelerate",),
    ),
    Scenario(
        "accelerate-short-window",
        "Accelerate loop over an epoch whose last window is short",
        _accelerate_short_window,
        ("accelerate",),
    ),
]
