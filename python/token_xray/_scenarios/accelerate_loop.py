"""Hand-written loops on Accelerate's gradient accumulation."""

from functools import partial
from typing import Any

import token_xray
from token_xray import _core
from token_xray._probes.word_tokenizer import tokenizer
from token_xray._scenarios import Scenario
from token_xray._scenarios._parts import LENGTHS, token_mean_panel

_STEPS = 4


def _loop(model: Any, sequences: list[list[int]], count_targets: bool) -> None:
    import torch
    from accelerate import Accelerator
    from transformers import DataCollatorForLanguageModeling

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=_STEPS)
    collator = DataCollatorForLanguageModeling(tokenizer(model.config.vocab_size), mlm=False)
    rows = [{"input_ids": ids} for ids in sequences]
    loader = torch.utils.data.DataLoader(rows, len(rows) // _STEPS, collate_fn=collator)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    targets = sum(len(ids) - 1 for ids in sequences)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            if count_targets:
                # backward() divides by the accumulation steps.
                loss = loss * (batch["labels"][:, 1:] != -100).sum() * _STEPS / targets
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def _counted() -> _core.Panel:
    return token_mean_panel(token_xray.xray(partial(_loop, count_targets=True), LENGTHS))


def _uncounted() -> _core.Panel:
    report = token_xray.xray(partial(_loop, count_targets=False), LENGTHS)
    split = _core.microbatches(len(LENGTHS), len(LENGTHS) // _STEPS)
    means = _core.mean_of_microbatch_means(report.targets, split)
    return token_mean_panel(report, "microbatch-mean", means)


SCENARIOS = [
    Scenario(
        "accelerate-token-count",
        "Accelerate loop that counts the update's targets",
        _counted,
        ("accelerate",),
    ),
    Scenario(
        "accelerate-mean-loss",
        "Accelerate loop on the model's mean loss",
        _uncounted,
        ("accelerate",),
    ),
]
