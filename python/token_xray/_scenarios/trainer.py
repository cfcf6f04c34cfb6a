"""The transformers Trainer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import token_xray
from token_xray import _core
from token_xray._probes.word_tokenizer import tokenizer
from token_xray._results.report import Report
from token_xray._scenarios import Scenario
from token_xray._scenarios._parts import (
    LENGTHS,
    one_update,
    release_is,
    scaled,
    token_mean_panel,
    train,
)


def _release_is(series: str) -> bool:
    return release_is("transformers", series)


@dataclass
class _Step:
    """Builds a Trainer and calls train(), with the default clipping and optimizer."""

    size: int = 2
    seed: int = 42
    smoothing: float = 0.0
    padding_side: str = "right"
    pad_token: str = "<pad>"
    # Without labels in the rows, DataCollatorForLanguageModeling makes them.
    labels: Callable[[list[int]], list[int]] | None = list
    logged_loss: float = math.nan

    def __call__(self, model: Any, sequences: list[list[int]]) -> None:
        import transformers

        pad = tokenizer(
            model.config.vocab_size, padding_side=self.padding_side, pad_token=self.pad_token
        )
        if self.labels is None:
            rows = [{"input_ids": ids} for ids in sequences]
            collator = transformers.DataCollatorForLanguageModeling(pad, mlm=False)
        else:
            rows = [{"input_ids": ids, "labels": self.labels(ids)} for ids in sequences]
            collator = transformers.DataCollatorForSeq2Seq(pad)
        with one_update(self.size, len(rows) // self.size) as settings:
            args = transformers.TrainingArguments(
                seed=self.seed, label_smoothing_factor=self.smoothing, **settings
            )
            self.logged_loss = train(transformers.Trainer(model, args, collator, rows))


def _counts_first_labels(report: Report) -> _core.Panel:
    weights = _core.fixed_denominator(report.targets, sum(report.lengths))
    return token_mean_panel(report, "count-before-shift", weights)


def _judged(report: Report, first_labels: bool = True, local_mean: bool = False) -> _core.Panel:
    """A token mean is expected, except from the old releases whose faults are known.

    `local_mean` says that the loss is one that did not take the update's count in 5.9.
    """
    passes = len(report.split[0]) if report.split else 1
    if passes > 1:
        means = _core.mean_of_microbatch_means(report.targets, report.split)
        if _release_is("4.45"):
            return token_mean_panel(report, "microbatch-mean", means)
        if _release_is("5.5.1") and first_labels and not local_mean:
            weights = _core.fixed_denominator(report.targets, passes * sum(report.lengths))
            return token_mean_panel(report, "accumulation-factor", weights)
        if _release_is("5.9") and local_mean:
            return token_mean_panel(report, "microbatch-sum", scaled(means, passes))
    if _release_is("5.9") and first_labels:
        return _counts_first_labels(report)
    return token_mean_panel(report)


def _one_batch() -> _core.Panel:
    return _judged(token_xray.xray(_Step(size=8), LENGTHS))


def _accumulation() -> _core.Panel:
    return _judged(token_xray.xray(_Step(), LENGTHS))


def _shuffled() -> _core.Panel:
    return _judged(token_xray.xray(_Step(seed=7), LENGTHS))


def _left_padding() -> _core.Panel:
    step = _Step(padding_side="left", labels=lambda ids: [-100, *ids[1:]])
    return _judged(token_xray.xray(step, LENGTHS), first_labels=False)


def _left_padding_with_own_collator() -> _core.Panel:
    report = token_xray.xray(_Step(size=8, padding_side="left", labels=None), LENGTHS)
    # In every row but the longest, the last pad is trained to predict the first token.
    counted = sum(LENGTHS) - (0 if _release_is("5.9") else 1)
    weights = _core.fixed_denominator(report.targets, counted)
    return token_mean_panel(report, "left-padding", weights)


def _label_smoothing() -> _core.Panel:
    report = token_xray.xray(_Step(smoothing=0.1), LENGTHS, label_smoothing=0.1)
    return _judged(report, local_mean=True)


def _pad_is_eos() -> _core.Panel:
    step = _Step(size=8, pad_token="</s>", labels=None)
    report = token_xray.xray(step, LENGTHS, ends_with_eos=True)
    weights = _core.labels_equal_to_pad_masked(report.targets)
    if _release_is("5.9"):
        weights = scaled(weights, 1 - len(LENGTHS) / sum(report.targets))
    return token_mean_panel(report, "lost-eos", weights)


def _logged_loss() -> _core.Panel:
    from token_xray._support.options import Options
    from token_xray._trials.trial import Trial

    step, options = _Step(), Options()
    trial = Trial("xray", options.layout("xray", LENGTHS), options)
    trial.run(lambda: step(trial.model, trial.batch.sequences))
    update = trial.result()
    log_probabilities = _core.target_log_probabilities(trial.batch, trial.planted, trial.loss)
    objective = -sum(
        w * log_p
        for weights, row in zip(update.reading.weights, log_probabilities, strict=True)
        for w, log_p in zip(weights, row, strict=True)
    )
    if not math.isclose(step.logged_loss, objective, rel_tol=update.reading.tolerance):
        text = f"the Trainer logs a loss of {step.logged_loss:.6g}, but trains on {objective:.6g}."
        fix = "log the same sum that backward is called on."
        update.reading.findings += [_core.Cause("logged-loss", text, fix)]
    return _judged(trial.report(update))


def _mamba() -> _core.Panel:
    from transformers import MambaConfig

    return _judged(token_xray.xray(_Step(), LENGTHS, config=MambaConfig()), local_mean=True)


def _gpt2() -> _core.Panel:
    from transformers import GPT2Config

    report = token_xray.xray(_Step(), LENGTHS, config=GPT2Config())
    # The Trainer counts shifted labels only if the class's name says that it is a causal LM.
    return _counts_first_labels(report) if _release_is("5.27") else _judged(report)


SCENARIOS = [
    Scenario(f"trainer-{name}", f"Trainer, {title}", measure, ("accelerate",))
    for name, title, measure in (
        ("one-batch", "one batch of 8", _one_batch),
        ("accumulation", "4 micro-batches of 2", _accumulation),
        ("shuffled", "4 micro-batches of 2 in another order", _shuffled),
        ("left-padding", "left padding, first labels masked", _left_padding),
        (
            "left-padding-collator",
            "left padding, its own collator",
            _left_padding_with_own_collator,
        ),
        ("label-smoothing", "label smoothing with accumulation", _label_smoothing),
        ("pad-is-eos", "pad = EOS, its own collator", _pad_is_eos),
        ("logged-loss", "the logged loss is the objective", _logged_loss),
        ("mamba", "Mamba with accumulation", _mamba),
        ("gpt2", "GPT-2 with accumulation", _gpt2),
    )
]
