"""Runs of unmodified libraries, each with what it must read.

To add one, write it in any module of this package and list it in that module's SCENARIOS. Such a
module imports torch and the other libraries inside its functions only, so that a scenario whose
library is missing can be listed as skipped.
"""

import importlib
import importlib.metadata
import importlib.util
import pkgutil
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from token_xray import _core

_ALWAYS_NEEDED = ("torch", "transformers")


class Skip(Exception):
    """Raised by a scenario that cannot run here, with the reason."""


@dataclass(frozen=True)
class Scenario:
    id: str
    title: str
    measure: Callable[[], _core.Panel]
    # Libraries besides torch and transformers.
    needs: Sequence[str] = ()
    section: _core.Section = _core.Section.WEIGHTS


def scenarios(only: str = "*") -> list[Scenario]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{n}") for n in names if not n.startswith("_")]
    return [s for module in modules for s in module.SCENARIOS if fnmatchcase(s.id, only)]


def run(scenario: Scenario) -> _core.Panel:
    """The scenario's panel. One that raises has no reading, and counts as not as expected."""
    panel, versions = _core.Panel(), {"python": platform.python_version()}
    panel.section = scenario.section
    try:
        for library in (*_ALWAYS_NEEDED, *scenario.needs):
            if importlib.util.find_spec(library) is None:
                raise Skip(f"{library} is not installed")
            versions[library] = importlib.metadata.version(library)
        panel = scenario.measure()
    except Skip as reason:
        panel.verdict, panel.summary = _core.PanelVerdict.SKIPPED, str(reason)
    except Exception as error:
        panel.verdict, panel.summary = _core.PanelVerdict.NO_READING, "did not run"
        panel.surprise = f"{type(error).__name__}: {error}"
    panel.id, panel.kind, panel.title = scenario.id, _core.PanelKind.REAL, scenario.title
    panel.versions = {**panel.versions, **versions}
    return panel
