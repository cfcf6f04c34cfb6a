"""Released Python names keep working, and nothing becomes public by accident."""

import inspect
import json
from pathlib import Path

import token_xray

RELEASED = Path(__file__).parents[1] / "data" / "python_surface.json"


def described(member):
    """Its parameters without their annotations, or None for what is not a function."""
    if not (inspect.isfunction(member) or inspect.ismethod(member)):
        return None
    parameters = inspect.signature(member).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def surface(owner=token_xray, prefix=""):
    names = owner.__all__ if inspect.ismodule(owner) else dir(owner)
    for name in names:
        if name.startswith("_") or hasattr(Exception, name):
            continue
        member = getattr(owner, name)
        yield prefix + name, described(member)
        if inspect.ismodule(member) or inspect.isclass(member):
            yield from surface(member, f"{prefix}{name}.")


def test_the_public_names_and_parameters_are_the_released_ones():
    assert dict(surface()) == json.loads(RELEASED.read_text())
