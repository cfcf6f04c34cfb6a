import os
import subprocess
from pathlib import Path

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def _collate(sequences):
    import torch

    width = max(map(len, sequences))
    ids = torch.tensor([s + [0] * (width - len(s)) for s in sequences])
    mask = torch.tensor([[1] * len(s) + [0] * (width - len(s)) for s in sequences])
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.fixture(scope="session")
def collate():
    """Pads sequences on the right with id 0."""
    return _collate


@pytest.fixture(scope="session")
def token_mean():
    """A right step, in micro-batches of two."""

    def step(model, sequences):
        targets = sum(len(s) - 1 for s in sequences)
        for i in range(0, len(sequences), 2):
            model(**_collate(sequences[i : i + 2]), num_items_in_batch=targets).loss.backward()

    return step


@pytest.fixture(scope="session")
def mean_of_means():
    """A wrong step, in micro-batches of two."""

    def step(model, sequences):
        for i in range(0, len(sequences), 2):
            (model(**_collate(sequences[i : i + 2])).loss * 2 / len(sequences)).backward()

    return step


def _side_environment(*requirements):
    """An interpreter with these packages over the development environment's PyTorch."""
    script = Path(__file__).resolve().parents[2] / "tools/develop/side-python"
    return Path(subprocess.check_output([script, *requirements], text=True).strip())


@pytest.fixture(scope="session")
def side_environment():
    return _side_environment
