"""Batches of prompts and completions, each with the objective that a step should give it.

A length counts a completion's tokens. `prompts` gives the prompts' lengths, or one for all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from token_xray import _core
from token_xray._objectives.preference_and_rl import Objective
from token_xray._support.core_structs import filled, plain

# For each builder: its settings, its kind of objective, and the functions that make that kind.
_BUILDERS = {
    "completions": (_core.Completions, None, ""),
    "unpaired_preferences": (_core.Completions, _core.Kto, "kto"),
    "preference_pairs": (_core.PreferencePairs, _core.Preference, "preference"),
    "rollout_groups": (
        _core.RolloutGroups,
        _core.PolicyGradient,
        "trl_grpo, trl_rloo, verl or policy_gradient",
    ),
}


@dataclass(frozen=True)
class SampleBatch:
    """What `xray_samples` takes. It holds plain values, so it can travel to another process."""

    _builder: str
    _objective: Objective | None
    _settings: dict[str, Any]

    def __post_init__(self) -> None:
        self._core()

    def _core(self, **changed: Any) -> _core.SampleBatch:
        struct, kind, makers = _BUILDERS[self._builder]
        settings = self._settings | changed
        if isinstance(settings.get("prompts"), int):
            settings["prompts"] = [settings["prompts"]]
        build, rows = getattr(_core, self._builder), filled(self._builder, struct(), settings)
        if kind is None:
            return build(rows)
        objective = self._objective._core() if isinstance(self._objective, Objective) else None
        if not isinstance(objective, kind):
            raise TypeError(
                f"{self._builder}: the objective must come from token_xray.intended's {makers}, "
                f"but is {self._objective!r}."
            )
        return build(objective, rows)


def completions(lengths: Sequence[int] | None = None, **settings: Any) -> SampleBatch:
    """Rows with a prompt of their own, for a token mean over the completions."""
    return SampleBatch("completions", None, plain({"lengths": lengths, **settings}))


def unpaired_preferences(
    objective: Objective, lengths: Sequence[int] | None = None, **settings: Any
) -> SampleBatch:
    """Rows for KTO. `desirable` gives each row's side, which becomes its reward of 1 or 0."""
    return SampleBatch("unpaired_preferences", objective, plain({"lengths": lengths, **settings}))


def preference_pairs(
    objective: Objective,
    chosen: Sequence[int] | None = None,
    rejected: Sequence[int] | None = None,
    **settings: Any,
) -> SampleBatch:
    """Rows 2p and 2p + 1 are the chosen and the rejected completion of prompt p.

    `split[rank][micro-batch]` lists the pairs of the update, if it does not train each once.
    `per_microbatch` says that the loss is meant to be a mean of micro-batch means.
    """
    given = {"chosen": chosen, "rejected": rejected, **settings}
    return SampleBatch("preference_pairs", objective, plain(given))


def rollout_groups(
    objective: Objective,
    lengths: Sequence[Sequence[int]] | None = None,
    rewards: Sequence[Sequence[float]] | None = None,
    **settings: Any,
) -> SampleBatch:
    """Groups of completions that share a prompt: one list of lengths, and of rewards, for each.

    `off_policy` plants an old policy with ratios on both sides of each clip edge. `truncated`
    lists the rows without EOS, `generation_size` is the rows of a generation batch, and
    `split[rank][micro-batch]` lists the rows of the update, if it does not train each once.
    """
    given = {"lengths": lengths, "rewards": rewards, **settings}
    return SampleBatch("rollout_groups", objective, plain(given))
