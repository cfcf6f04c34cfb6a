"""What the scenarios share. Each function imports the libraries that it needs."""

import importlib.metadata
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from token_xray import _core
from token_xray._results.report import Report
from token_xray._support.arguments import Weights

LENGTHS = [5, 9, 3, 12, 7, 4, 10, 6]


def release_is(library: str, series: str) -> bool:
    """Whether the installed release is this one, or one of this series."""
    return f"{importlib.metadata.version(library)}.".startswith(f"{series}.")


def scaled(weights: Weights, factor: float) -> Weights:
    return [[w * factor for w in row] for row in weights]


def token_mean_panel(
    report: Report, cause: str = "", weights: Weights | None = None
) -> _core.Panel:
    """Judged against the token mean. A cause, and its closed form, say how it must fail."""
    objective = _core.token_mean_objective(report._core)
    return _core.weight_panel(report._core, objective, _core.Expectation(cause, weights))


@contextmanager
def one_update(size: int, steps: int) -> Iterator[dict[str, Any]]:
    """Training arguments for one quiet update of `steps` micro-batches on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        yield {
            "output_dir": folder,
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": steps,
            "max_steps": 1,
            "use_cpu": True,
            "bf16": False,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "log_level": "error",
        }


def train(trainer: Any) -> float:
    """Trains without printing, and returns the loss that the trainer reports."""
    from transformers import PrinterCallback

    trainer.remove_callback(PrinterCallback)
    return float(trainer.train().training_loss)
