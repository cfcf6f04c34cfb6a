"""Replays of TRL's DPOTrainer and GRPOTrainer, after imports."""

import time
from typing import Any

import torch
from bench_python import show
from token_xray import xray_trainer
from token_xray._scenarios._trl_trainers import dpo_trainer, grpo_trainer


def replay(what: str, configured: Any) -> None:
    with configured as trainer:
        start = time.perf_counter()
        report = xray_trainer(trainer)
        report.assert_weights()
        show(what, time.perf_counter() - start, "s", "under 5")
    meant, read = (
        torch.tensor([w for row in rows or () for w in row], dtype=torch.float64)
        for rows in (report.intended, report.weights)
    )
    error = (read - meant).abs() / meant.abs().clamp(min=meant.abs().mean())
    show("  largest relative error", float(error.max()), "", "1e-5")


def main() -> None:
    replay("DPOTrainer, 16 pairs", dpo_trainer(size=4, steps=4))
    replay("GRPOTrainer, two iterations with KL", grpo_trainer(num_iterations=2, beta=0.04))
    replay("GRPOTrainer, a group of 64", grpo_trainer(size=16, num_generations=64))


if __name__ == "__main__":
    main()
