"""TRL's DPOTrainer and GRPOTrainer, each against the objective that its config names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import token_xray
from token_xray import _core
from token_xray._scenarios import Scenario
from token_xray._scenarios._trl_trainers import dpo_trainer, grpo_trainer


def _measure(configured: Callable[..., Any], **settings: Any) -> _core.Panel:
    with configured(**settings) as trainer:
        report = token_xray.xray_trainer(trainer)
    return _core.weight_panel(report._core, report._objective, _core.Expectation())


def _dpo(name: str, title: str, faults: tuple[int, ...] = (), **settings: Any) -> Scenario:
    measure = partial(_measure, dpo_trainer, **settings)
    return Scenario(f"trl-dpo-{name}", f"DPOTrainer, {title}", measure, ("trl",), faults)


def _grpo(name: str, title: str, faults: tuple[int, ...] = (), **settings: Any) -> Scenario:
    measure = partial(_measure, grpo_trainer, **settings)
    return Scenario(f"trl-grpo-{name}", f"GRPOTrainer, {title}", measure, ("trl",), faults)


SCENARIOS = [
    _dpo("sigmoid", "sigmoid over 2 micro-batches", (29,), loss_type="sigmoid"),
    _dpo("ipo", "ipo over 2 micro-batches", loss_type="ipo"),
    _grpo("grpo", "grpo", loss_type="grpo"),
    _grpo("bnpo", "bnpo", loss_type="bnpo"),
    _grpo("dapo", "dapo", loss_type="dapo"),
    _grpo("dr-grpo", "dr_grpo", loss_type="dr_grpo", scale_rewards="none"),
    _grpo("two-iterations", "two iterations, off policy", num_iterations=2, epsilon_high=0.28),
    _grpo(
        "two-iterations-one-update",
        "two iterations within one update",
        num_iterations=2,
        steps_per_generation=2,
    ),
    _grpo("kl", "with a KL term, off policy", beta=0.04, num_iterations=2),
    _grpo("long-generation", "one generation for two updates", (30,), steps_per_generation=8),
    _grpo("short-generation", "two generations in one update", (30,), steps_per_generation=2),
    _grpo(
        "gspo",
        "grpo with sequence-level ratios",
        (32,),
        loss_type="grpo",
        importance_sampling_level="sequence",
        num_iterations=2,
    ),
]
