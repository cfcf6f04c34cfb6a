"""The objectives of TRL and verl, from settings with those libraries' names and defaults.

Each takes a `version`. By default it follows the installed release, or else the newest known one.
"""

from collections.abc import Mapping, Sequence
from importlib import metadata

from token_xray._objectives.preference_and_rl import PolicyGradient, Preference, Setting, Settings
from token_xray._support.core_structs import plain

# These settings of the loss change no token's weight in one update: they move the reference
# between updates, act on a router, or tune something that the core refuses when it is turned on.
_TRL_INERT = {
    "router_aux_loss_coef",
    "sync_ref_model",
    "ref_model_mixup_alpha",
    "ref_model_sync_steps",
}
_GRPO_INERT = {
    *_TRL_INERT,
    *(f"entropy_{name}" for name in ("coef_min", "coef_max", "coef_delta", "target")),
    *(f"vllm_importance_sampling_{name}" for name in ("mode", "clip_min", "clip_max", "cap")),
}
_VERL_INERT = {
    *("clip_cov_ratio", "clip_cov_lb", "clip_cov_ub", "kl_cov_ratio", "ppo_kl_coef", "dro_beta"),
    *("gamma", "lam", "pf_ppo", "gdpo_reward_keys", "gdpo_reward_weights", "calculate_entropy"),
}
_VERL_PARTS_INERT = {
    "kl_ctrl": {"horizon", "target_kl"},
    "rollout_correction": {
        "rollout_is_threshold",
        "rollout_is_batch_normalize",
        "rollout_rs_threshold",
        "loss_type",
    },
}


def _without(inert: set[str], settings: Mapping[str, Setting]) -> Settings:
    return {name: plain(value) for name, value in settings.items() if name not in inert}


def _for_release(library: str, inert: set[str], given: Settings) -> Settings:
    """The version is fixed here, so that the objective is the same in every process."""
    settings = _without(inert, given)
    if settings.get("version") is None:
        installed = next(iter(metadata.distributions(name=library)), None)
        settings |= {"version": installed.version} if installed else {}
    return settings


def scale_name(given: Setting) -> Setting:
    """TRL takes True and False for `scale_rewards`, too."""
    return ("group" if given else "none") if isinstance(given, bool | int) else given


def preference(loss_type: str | Sequence[str] | None = None, **settings: Setting) -> Preference:
    """DPO and its relatives, with the names and defaults of TRL's DPOConfig.

    Beyond TRL's loss types there are conservative, simpo, cpo and orpo.
    """
    given = {"loss_type": [loss_type] if isinstance(loss_type, str) else loss_type, **settings}
    return Preference("preference", _for_release("trl", _TRL_INERT, given))


def trl_grpo(loss_type: str | None = None, **settings: Setting) -> PolicyGradient:
    """The GRPO family, with the names and defaults of TRL's GRPOConfig.

    A `version` that you name is followed with its known faults, and the installed one without.
    """
    if "scale_rewards" in settings:
        settings["scale_rewards"] = scale_name(settings["scale_rewards"])
    if settings.get("version") is None:
        settings.setdefault("known_faults", False)
    return PolicyGradient(
        "trl_grpo", _for_release("trl", _GRPO_INERT, {"loss_type": loss_type, **settings})
    )


def trl_rloo(**settings: Setting) -> PolicyGradient:
    """RLOO, with the names and defaults of TRL's RLOOConfig."""
    return PolicyGradient("trl_rloo", _for_release("trl", _TRL_INERT, settings))


def verl(**settings: Setting) -> PolicyGradient:
    """verl's losses, with the names and defaults of its `actor` and `algorithm` configs.

    The settings of `policy_loss`, such as `loss_mode`, may stand in that dict or on their own.
    """
    if isinstance(nested := settings.get("policy_loss"), Mapping):
        # Only the loss mode bypass_mode reads the correction that policy_loss holds.
        inner = _without({"rollout_correction"}, nested)
        if twice := sorted(inner.keys() & settings.keys()):
            raise TypeError(f"verl: {twice[0]} is given both in policy_loss and on its own.")
        settings = {**_without({"policy_loss"}, settings), **inner}
    for name, inert in _VERL_PARTS_INERT.items():
        if isinstance(part := settings.get(name), Mapping):
            settings[name] = _without(inert, part)
    return PolicyGradient("verl", _for_release("verl", _VERL_INERT, settings))
