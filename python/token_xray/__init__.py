"""A unit test for language-model training steps: what weight did each token get?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from token_xray import _core

__version__: str = _core.version()

if TYPE_CHECKING:
    from token_xray import intended as intended
    from token_xray._batches import completions as completions
    from token_xray._batches import preference_pairs as preference_pairs
    from token_xray._batches import rollout_groups as rollout_groups
    from token_xray._batches import unpaired_preferences as unpaired_preferences
    from token_xray._ddp import xray_ddp as xray_ddp
    from token_xray._leak_report import LeakReport as LeakReport
    from token_xray._leaks import leaks as leaks
    from token_xray._measure import xray as xray
    from token_xray._measure import xray_updates as xray_updates
    from token_xray._oom import OomReport as OomReport
    from token_xray._oom import assert_survives_oom as assert_survives_oom
    from token_xray._oom import sweep_oom as sweep_oom
    from token_xray._rank_states import RankFailure as RankFailure
    from token_xray._report import Report as Report
    from token_xray._samples import xray_samples as xray_samples
    from token_xray._trainer import xray_trainer as xray_trainer
    from token_xray._updates import Epoch as Epoch
    from token_xray._updates import Update as Update
    from token_xray._updates import measure_ddp_update as measure_ddp_update
    from token_xray._updates import measure_epoch as measure_epoch
    from token_xray._updates import measure_update as measure_update

# Each name's module is imported on first use, so that the closed forms need no torch.
_HOMES = {
    "Epoch": "_updates",
    "LeakReport": "_leak_report",
    "OomReport": "_oom",
    "RankFailure": "_rank_states",
    "Report": "_report",
    "Update": "_updates",
    "assert_survives_oom": "_oom",
    "completions": "_batches",
    "intended": "intended",
    "leaks": "_leaks",
    "measure_ddp_update": "_updates",
    "measure_epoch": "_updates",
    "measure_update": "_updates",
    "preference_pairs": "_batches",
    "rollout_groups": "_batches",
    "sweep_oom": "_oom",
    "unpaired_preferences": "_batches",
    "xray": "_measure",
    "xray_ddp": "_ddp",
    "xray_samples": "_samples",
    "xray_trainer": "_trainer",
    "xray_updates": "_measure",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'token_xray' has no attribute {name!r}")
    try:
        module = import_module(f"token_xray.{_HOMES[name]}")
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers"):
            raise
        raise ModuleNotFoundError(
            f"token_xray.{name} needs torch and transformers, but {error.name} is not installed. "
            "Install the versions that you train with.",
            name=error.name,
        ) from error
    return module if _HOMES[name] == name else getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
