"""A trial on a batch of prompts and completions."""

from dataclasses import dataclass, fields
from typing import Any

import torch

from token_xray import _core
from token_xray._objectives.sample_batches import SampleBatch
from token_xray._probes.llama import llama_probe
from token_xray._results.report import Report
from token_xray._support.options import Options, precision
from token_xray._support.process_state import undisturbed
from token_xray._trials.trial import Trial


@dataclass(frozen=True)
class Sample:
    """One row. Rows of one `group` share their prompt, and are consecutive."""

    prompt: list[int]
    completion: list[int]
    group: int
    # For preferences, 1 if the row is chosen or desirable, and else 0.
    reward: float
    truncated: bool
    # One per completion token, at the measurement's temperature.
    old_log_probs: list[float]
    reference_log_probs: list[float]

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.completion


@dataclass(frozen=True)
class Samples:
    """The rows, and two frozen causal LMs that give the log-probabilities which each row holds."""

    rows: list[Sample]
    reference: Any
    old_policy: Any


class SampleTrial(Trial):
    """A trial whose report carries the weights that the batch's objective asks for.

    `frozen` is the type of the reference and the old policy, if they are kept from autocast.
    """

    def __init__(
        self,
        operation: str,
        batch: SampleBatch,
        options: Options,
        pad_id: int = _core.PAD_ID,
        frozen: torch.dtype | None = None,
    ) -> None:
        layout = batch._core().layout(options.data(operation))
        layout.pad_id = pad_id
        super().__init__(operation, layout, options)
        self._given, self._frozen = batch, frozen
        self.measurement = self.measurement_with()

    def measurement_with(self, **changed: Any) -> _core.SampleMeasurement:
        """With other settings of the batch, which must leave its rows as they are."""
        types = [self._frozen] if self._frozen else [self.options.stored, self.options.autocast]
        coarsest = max(map(precision, filter(None, types)))
        batch = self._given._core(**changed)
        return _core.SampleMeasurement(batch, self.batch, self.planted, self.loss, coarsest)

    def samples(self) -> Samples:
        names = [field.name for field in fields(Sample)]
        rows = [Sample(*(getattr(row, name) for name in names)) for row in self.measurement.samples]
        with undisturbed():
            frozen = [
                llama_probe(planted, self._frozen or self.options.stored, self.options.device).model
                for planted in (self.measurement.reference, self.measurement.old_policy)
            ]
        return Samples(rows, *(model.requires_grad_(False).eval() for model in frozen))

    def judged(self, reading: _core.Reading, log_probs: _core.Precision | None = None) -> Report:
        """`log_probs` is their type in the step, where that is finer than its coarsest."""
        return Report(self.measurement.judge(reading, log_probs))
