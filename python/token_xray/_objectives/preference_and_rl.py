"""The preference and policy-gradient objectives. All weights here are raw."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from token_xray import _core
from token_xray._support.arguments import Weights
from token_xray._support.core_structs import filled, plain

Setting: TypeAlias = "float | str | Iterable[Setting] | Mapping[str, Setting] | None"
Settings = dict[str, Setting]
Rows = Iterable[Iterable[float]]
Split = Sequence[Sequence[Sequence[int]]]


def _verl(name: str, given: Settings) -> _core.PolicyGradient:
    config = filled(name, _core.Verl(), given)
    # For these two, None is not the default: it tells verl to use clip_ratio.
    for side in ("clip_ratio_low", "clip_ratio_high"):
        if given.get(side, 0) is None:
            setattr(config, side, None)
    return _core.verl(config)


_POLICY_GRADIENTS: dict[str, Callable[[str, Settings], _core.PolicyGradient]] = {
    "policy_gradient": lambda name, given: filled(name, _core.PolicyGradient(), given),
    "trl_grpo": lambda name, given: _core.trl_grpo(filled(name, _core.TrlGrpo(), given)),
    "trl_rloo": lambda name, given: _core.trl_rloo(filled(name, _core.TrlRloo(), given)),
    "verl": _verl,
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


def kto(**settings: float) -> Kto:
    """KTO: `beta`, `desirable_weight`, `undesirable_weight`, and the KL estimate as `baseline`."""
    return Kto("kto", plain(settings))


def policy_gradient(**parts: Setting) -> PolicyGradient:
    """A policy gradient from its parts: `rewards`, `advantage`, `surrogate`, `normaliser`, `kl`.

    Each is a dict of the fields in policy_gradient.hpp, such as `normaliser={"count": "rows"}`.
    """
    settings = plain(parts)
    # Python reserves the word, so the core's attribute ends with an underscore.
    if isinstance(surrogate := settings.get("surrogate"), dict) and "lambda" in surrogate:
        surrogate["lambda_"] = surrogate.pop("lambda")
    return PolicyGradient("policy_gradient", settings)
