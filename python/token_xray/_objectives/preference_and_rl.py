"""The preference and policy-gradient objectives. All weights here are raw."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from token_xray import _core
from token_xray._support.arguments import Weights, integers, rows
from token_xray._support.core_structs import filled, plain

Split = Sequence[Sequence[Sequence[int]]]
_STRUCTS = {
    "preference": _core.Preference,
    "kto": _core.Kto,
    "policy_gradient": _core.PolicyGradient,
    "trl_grpo": _core.TrlGrpo,
    "trl_rloo": _core.TrlRloo,
    "verl": _core.Verl,
}


@dataclass(frozen=True, repr=False)
class Objective:
    """What a batch builder takes. It holds plain values, so it can travel to another process."""

    _name: str
    _settings: dict[str, Any]

    def __post_init__(self) -> None:
        core = self._core()
        if not isinstance(core, _core.Kto):
            _core.require_objective(core)

    def weights(self, log_probs: Iterable[Any], split: Split = (), **inputs: Any) -> Weights:
        """The closed form on your own numbers: one row of log-probabilities per completion.

        Preferences take `reference_log_probs`, with chosen and rejected rows in turn, and ORPO
        `prompt_targets`. KTO takes `reference_log_probs` and `desirable`. Policy gradients take
        `rewards`, `group_sizes`, `old_log_probs`, `reference_log_probs`, `truncated` and
        `generation_size`. `split[rank][micro-batch]` lists the rows, or pairs, of one update.
        """
        core, inputs = self._core(), {"log_probs": log_probs, **inputs}
        if isinstance(core, _core.PolicyGradient):
            rollouts = filled("weights", _core.Rollouts(), inputs)
            return _core.policy_gradient(core, rollouts, plain(split))
        if isinstance(core, _core.Preference):
            return _core.preference(core, filled("weights", _core.Pairs(), inputs), plain(split))
        desirable = [bool(flag) for flag in inputs.pop("desirable", ())]
        given = filled("weights", _core.Pairs(), inputs)
        return _core.kto(core, given.log_probs, given.reference_log_probs, desirable, plain(split))

    def _core(self) -> Any:
        struct = filled(self._name, _STRUCTS[self._name](), self._settings)
        is_preset = self._name in ("trl_grpo", "trl_rloo", "verl")
        return getattr(_core, self._name)(struct) if is_preset else struct

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{n}={v!r}' for n, v in self._settings.items())})"


def preference(loss_type: str | Sequence[str] | None = None, **settings: Any) -> Objective:
    """DPO and its relatives, with the names and defaults of TRL's DPOConfig.

    Beyond TRL's loss types there are conservative, simpo, cpo and orpo.
    """
    types = [loss_type] if isinstance(loss_type, str) else loss_type
    return Objective("preference", plain({"loss_type": types, **settings}))


def kto(**settings: Any) -> Objective:
    """KTO: `beta`, `desirable_weight`, `undesirable_weight`, and the KL estimate as `baseline`."""
    return Objective("kto", plain(settings))


def trl_grpo(loss_type: str | None = None, **settings: Any) -> Objective:
    """The GRPO family, with the names and defaults of TRL's GRPOConfig."""
    if "scale_rewards" in settings:
        settings["scale_rewards"] = _scale(settings["scale_rewards"])
    return Objective("trl_grpo", plain({"loss_type": loss_type, **settings}))


def trl_rloo(**settings: Any) -> Objective:
    """RLOO, with the names and defaults of TRL's RLOOConfig."""
    return Objective("trl_rloo", plain(settings))


def verl(**settings: Any) -> Objective:
    """verl's policy losses and aggregation modes, with the names and defaults of its config."""
    return Objective("verl", plain(settings))


def policy_gradient(**parts: Any) -> Objective:
    """A policy gradient from its parts: `advantage`, `surrogate`, `normaliser` and `kl`.

    Each is a dict of the fields in policy_gradient.hpp, such as `normaliser={"count": "rows"}`.
    """
    return Objective("policy_gradient", plain(parts))


def _scale(given: Any) -> Any:
    return ("group" if given else "none") if isinstance(given, bool | int) else given


def _numbers(operation: str, name: str, values: Iterable[Any]) -> list[float]:
    try:
        return [float("nan" if value is None else value) for value in values]
    except (TypeError, ValueError) as error:
        raise TypeError(f"{operation}: {name} must be a list of numbers ({error}).") from None


def dpo_sigmoid(
    chosen_lens: Sequence[int], rejected_lens: Sequence[int], deltas: Sequence[float], beta: float
) -> tuple[Weights, Weights]:
    """The weights of the chosen and of the rejected completions: ±β·σ(−β·δ) / pairs.

    δ is by how much the pair's log-ratio to the reference favours the chosen completion.
    """
    name = "dpo_sigmoid"
    return _core.dpo_sigmoid(
        integers(name, "chosen_lens", chosen_lens),
        integers(name, "rejected_lens", rejected_lens),
        _numbers(name, "deltas", deltas),
        float(beta),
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
    ratios: Iterable[Iterable[float]] | None = None,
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
    return _core.group_policy_gradient(
        objective._core(),
        integers(name, "lengths", lengths),
        _numbers(name, "rewards", rewards),
        None if ratios is None else rows(name, ratios),
    )
