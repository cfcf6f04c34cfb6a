"""Batches of prompts and completions, each with the objective that a step should give it.

A length counts a completion's tokens. `prompts` gives the prompts' lengths, or one for all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from token_xray import _core
from token_xray._objectives.preference_and_rl import (
    Kto,
    PolicyGradient,
    Preference,
    Setting,
    Settings,
)
from token_xray._support.core_structs import filled, plain


@dataclass(frozen=True)
class SampleBatch:
    """What `xray_samples` takes. It holds plain values, so it can travel to another process."""

    _builder: str
    _objective: Kto | Preference | PolicyGradient | None
    _settings: Settings

    def __post_init__(self) -> None:
        self._core()

    def _core(self, **changed: Setting) -> _core.SampleBatch:
        name, objective, given = self._builder, self._objective, self._settings | changed
        if isinstance(given.get("prompts"), int):
            given["prompts"] = [given["prompts"]]
        if name == "completions":
            return _core.completions(filled(name, _core.Completions(), given))
        if name == "unpaired_preferences" and isinstance(objective, Kto):
            return _core.unpaired_preferences(
                objective._core(), filled(name, _core.Completions(), given)
            )
        if name == "preference_pairs" and isinstance(objective, Preference):
            return _core.preference_pairs(
                objective._core(), filled(name, _core.PreferencePairs(), given)
            )
        if name == "rollout_groups" and isinstance(objective, PolicyGradient):
            return _core.rollout_groups(
                objective._core(), filled(name, _core.RolloutGroups(), given)
            )
        makers = {"unpaired_preferences": "kto", "preference_pairs": "preference"}
        raise TypeError(
            f"{name}: the objective must come from token_xray.intended's "
            f"{makers.get(name, 'trl_grpo, trl_rloo, verl or policy_gradient')}, "
            f"but is {objective!r}."
        )


def completions(lengths: Sequence[int] | None = None, **settings: Setting) -> SampleBatch:
    """Rows with a prompt of their own, for a token mean over the completions."""
    return SampleBatch("completions", None, plain({"lengths": lengths, **settings}))


def unpaired_preferences(
    objective: Kto, lengths: Sequence[int] | None = None, **settings: Setting
) -> SampleBatch:
    """Rows for KTO. `desirable` gives each row's side, which becomes its reward of 1 or 0."""
    return SampleBatch("unpaired_preferences", objective, plain({"lengths": lengths, **settings}))


def preference_pairs(
    objective: Preference,
    chosen: Sequence[int] | None = None,
    rejected: Sequence[int] | None = None,
    **settings: Setting,
) -> SampleBatch:
    """Rows 2p and 2p + 1 are the chosen and the rejected completion of prompt p.

    `split[rank][micro-batch]` lists the pairs of the update, if it does not train each once.
    `per_microbatch` says that the loss is meant to be a mean of micro-batch means.
    """
    given = {"chosen": chosen, "rejected": rejected, **settings}
    return SampleBatch("preference_pairs", objective, plain(given))


def rollout_groups(
    objective: PolicyGradient,
    lengths: Sequence[Sequence[int]] | None = None,
    rewards: Sequence[Sequence[float]] | None = None,
    **settings: Setting,
) -> SampleBatch:
    """Groups of completions that share a prompt: one list of lengths, and of rewards, for each.

    `off_policy` plants an old policy with ratios on both sides of each clip edge. `truncated`
    lists the rows without EOS, `generation_size` is the rows of a generation batch, and
    `split[rank][micro-batch]` lists the rows of the update, if it does not train each once.
    """
    given = {"lengths": lengths, "rewards": rewards, **settings}
    return SampleBatch("rollout_groups", objective, plain(given))
