"""Closed forms on bare completion lengths. They follow the newest known release of TRL."""

import math
from collections.abc import Iterable, Sequence

from token_xray import _core
from token_xray._objectives.preference_and_rl import Rows
from token_xray._objectives.presets import preference, scale_name, trl_grpo
from token_xray._support.arguments import Weights, integers, rows
from token_xray._support.core_structs import filled, plain


def _numbers(operation: str, name: str, values: Iterable[float | None]) -> list[float]:
    try:
        return [float("nan" if value is None else value) for value in values]
    except (TypeError, ValueError) as error:
        raise TypeError(f"{operation}: {name} must be a list of numbers ({error}).") from None


def _zeros(operation: str, name: str, lengths: Sequence[int]) -> Weights:
    counts = integers(operation, name, lengths)
    if min(counts, default=0) < 0:
        raise ValueError(f"{operation}: a completion cannot have {min(counts)} tokens.")
    return [[0.0] * count for count in counts]


def dpo_sigmoid(
    chosen_lens: Sequence[int], rejected_lens: Sequence[int], deltas: Sequence[float], beta: float
) -> tuple[Weights, Weights]:
    """The weights of the chosen and of the rejected completions: ±β·σ(−β·δ) / pairs.

    δ is by how much the pair's log-ratio to the reference favours the chosen completion.
    """
    name = "dpo_sigmoid"
    chosen, rejected = (
        _zeros(name, "chosen_lens", chosen_lens),
        _zeros(name, "rejected_lens", rejected_lens),
    )
    margins = _numbers(name, "deltas", deltas)
    if not len(chosen) == len(rejected) == len(margins):
        raise ValueError(
            f"{name}: there are {len(chosen)} chosen lengths, {len(rejected)} rejected lengths "
            f"and {len(margins)} deltas. Give one of each for every pair."
        )
    # All tokens of a completion have the same weight, so one token can stand for them.
    one_token = [[value] for margin in margins for value in (margin, 0.0)]
    found = preference(beta=float(beta), version="").weights(
        one_token, reference_log_probs=[[0]] * len(one_token)
    )
    return (
        [weight * len(row) for weight, row in zip(found[::2], chosen, strict=True)],
        [weight * len(row) for weight, row in zip(found[1::2], rejected, strict=True)],
    )


def group_advantages(
    rewards: Sequence[float], scale: bool | str = True, eps: float = 1e-4
) -> list[float]:
    """One group's rewards less their mean and, if `scale`, over their deviation + `eps`."""
    name = "group_advantages"
    advantage = filled(name, _core.Advantage(), {"scale": scale_name(plain(scale)), "epsilon": eps})
    return _core.advantages(advantage, _numbers(name, "rewards", rewards), [])


def group_policy_gradient(
    lengths: Sequence[int],
    rewards: Sequence[float],
    loss_type: str,
    ratios: Rows | None = None,
    epsilon_low: float = 0.2,
    epsilon_high: float | None = None,
    max_completion_length: int | None = None,
    scale_rewards: bool | str = True,
) -> tuple[list[float], Weights]:
    """The advantages and the weights of one group in one micro-batch. No ratios: on policy."""
    name = "group_policy_gradient"
    objective = trl_grpo(
        loss_type,
        epsilon=epsilon_low,
        epsilon_high=epsilon_high,
        max_completion_length=max_completion_length or 0,
        version="",
        scale_rewards=plain(scale_rewards),
    )
    log_probs = old = _zeros(name, "lengths", lengths)
    if ratios is not None:
        given = rows(name, ratios)
        if list(map(len, given)) != list(map(len, old)) or any(
            r <= 0 for row in given for r in row
        ):
            raise ValueError(f"{name}: give one positive ratio for each token, not {given}.")
        log_probs = [[math.log(ratio) for ratio in row] for row in given]
    scores = _numbers(name, "rewards", rewards)
    weights = objective.weights(log_probs, old_log_probs=old, rewards=scores)
    return _core.advantages(objective._core().advantage, scores, []), weights
