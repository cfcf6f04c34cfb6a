"""The preference and policy-gradient objectives. All weights here are raw."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from token_xray import _core
from token_xray._support.arguments import Weights, integers, rows
from token_xray._support.core_structs import filled, plain

Setting: TypeAlias = "float | str | Iterable[Setting] | Mapping[str, Setting] | None"
Settings = dict[str, Setting]
Rows = Iterable[Iterable[float]]
Split = Sequence[Sequence[Sequence[int]]]
_POLICY_GRADIENTS: dict[str, Callable[[str, Settings], _core.PolicyGradient]] = {
    "policy_gradient": lambda name, given: filled(name, _core.PolicyGradient(), given),
    "trl_grpo": lambda name, given: _core.trl_grpo(filled(name, _core.TrlGrpo(), given)),
    "trl_rloo": lambda name, given: _core.trl_rloo(filled(name, _core.TrlRloo(), given)),
    "verl": lambda name, given: _core.verl(filled(name, _core.Verl(), given)),
}


@dataclass(frozen=True, repr=False)
class Objective:
    """What a batch builder takes. It holds plain values, so it can travel to another process.

    Each kind has `weights`, which is the closed form on your own numbers. It takes one row of
    log-probabilities per completion, and `split[rank][micro-batch]` lists the rows, or pairs, of
    one update.
    """

    _name: str
    _settings: Settings

    def __post_init__(self) -> None:
        self._core()

    def _core(self) -> object:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{n}={v!r}' for n, v in self._settings.items())})"


class Preference(Objective):
    def weights(self, log_probs: Rows, split: Split = (), **inputs: Setting) -> Weights:
        """Rows alternate chosen and rejected. Takes `reference_log_probs` and `prompt_targets`."""
        pairs = filled("weights", _core.Pairs(), {"log_probs": log_probs, **inputs})
        return _core.preference(self._core(), pairs, plain(split))

    def _core(self) -> _core.Preference:
        core: _core.Preference = filled(self._name, _core.Preference(), self._settings)
        _core.require_objective(core)
        return core


class Kto(Objective):
    def weights(
        self, log_probs: Rows, split: Split = (), *, desirable: Iterable[int] = (), **inputs: Rows
    ) -> Weights:
        """Takes `reference_log_probs`."""
        given = filled("weights", _core.Pairs(), {"log_probs": log_probs, **inputs})
        sides = [bool(flag) for flag in desirable]
        return _core.kto(
            self._core(), given.log_probs, given.reference_log_probs, sides, plain(split)
        )

    def _core(self) -> _core.Kto:
        core: _core.Kto = filled(self._name, _core.Kto(), self._settings)
        return core


class PolicyGradient(Objective):
    def weights(self, log_probs: Rows, split: Split = (), **inputs: Setting) -> Weights:
        """Takes `rewards`, and the other fields of Rollouts in policy_gradient.hpp."""
        rollouts = filled("weights", _core.Rollouts(), {"log_probs": log_probs, **inputs})
        return _core.policy_gradient(self._core(), rollouts, plain(split))

    def _core(self) -> _core.PolicyGradient:
        core = _POLICY_GRADIENTS[self._name](self._name, self._settings)
        _core.require_objective(core)
        return core


def preference(loss_type: str | Sequence[str] | None = None, **settings: Setting) -> Preference:
    """DPO and its relatives, with the names and defaults of TRL's DPOConfig.

    Beyond TRL's loss types there are conservative, simpo, cpo and orpo.
    """
    types = [loss_type] if isinstance(loss_type, str) else loss_type
    return Preference("preference", plain({"loss_type": types, **settings}))


def kto(**settings: float) -> Kto:
    """KTO: `beta`, `desirable_weight`, `undesirable_weight`, and the KL estimate as `baseline`."""
    return Kto("kto", plain(settings))


def trl_grpo(loss_type: str | None = None, **settings: Setting) -> PolicyGradient:
    """The GRPO family, with the names and defaults of TRL's GRPOConfig."""
    if "scale_rewards" in settings:
        settings["scale_rewards"] = _scale(settings["scale_rewards"])
    return PolicyGradient("trl_grpo", plain({"loss_type": loss_type, **settings}))


def trl_rloo(**settings: Setting) -> PolicyGradient:
    """RLOO, with the names and defaults of TRL's RLOOConfig."""
    return PolicyGradient("trl_rloo", plain(settings))


def verl(**settings: Setting) -> PolicyGradient:
    """verl's policy losses and aggregation modes, with the names and defaults of its config."""
    return PolicyGradient("verl", plain(settings))


def policy_gradient(**parts: Setting) -> PolicyGradient:
    """A policy gradient from its parts: `advantage`, `surrogate`, `normaliser` and `kl`.

    Each is a dict of the fields in policy_gradient.hpp, such as `normaliser={"count": "rows"}`.
    """
    settings = plain(parts)
    # Python reserves the word, so the core's attribute ends with an underscore.
    if isinstance(surrogate := settings.get("surrogate"), dict) and "lambda" in surrogate:
        surrogate["lambda_"] = surrogate.pop("lambda")
    return PolicyGradient("policy_gradient", settings)


def _scale(given: Setting) -> Setting:
    return ("group" if given else "none") if isinstance(given, bool | int) else given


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
    found = preference(beta=float(beta)).weights(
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
    advantage = filled(name, _core.Advantage(), {"scale": _scale(plain(scale)), "epsilon": eps})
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
        max_completion_length=max_completion_length,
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
