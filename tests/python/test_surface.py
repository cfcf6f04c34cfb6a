"""The manual shows every public Python name. Any other name must start with an underscore."""

import inspect
import re
from pathlib import Path

import token_xray

ROOT = Path(__file__).parents[2]


def public_names(owner, prefix=""):
    """The dotted names of a module or class, with the attributes that its constructor sets."""
    names = set(dir(owner))
    if inspect.ismodule(owner):
        # A module also has the names that it imports for its own use.
        names = getattr(owner, "__all__", None) or re.findall(
            r"^(?:def|from .* as) (\w+)", inspect.getsource(owner), re.MULTILINE
        )
    if inspect.isclass(owner) and inspect.isfunction(owner.__init__):
        names.update(re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(owner.__init__)))
    for name in sorted(names):
        if name.startswith("_") or hasattr(Exception, name):
            continue
        yield prefix + name
        member = getattr(owner, name, None)
        if inspect.ismodule(member) or inspect.isclass(member):
            yield from public_names(member, f"{prefix}{name}.")


def not_shown(names, manual):
    """A name is shown if it stands in code: between backticks, or in a fenced block."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    words = set(re.findall(r"\w+", code))
    return [name for name in names if name.rpartition(".")[2] not in words]


def test_the_manual_shows_every_public_name():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    names = list(public_names(token_xray))
    assert {"Verdict.outcome", "Update.applied", "intended.token_mean"} <= set(names)
    assert not_shown(names, "\n".join(page.read_text() for page in pages)) == []


def test_a_name_in_prose_or_inside_another_is_not_shown():
    manual = "The table and `to_json()`.\n```python\nreport.save(path)\n```\n"
    names = ["Report.table", "Report.json", "Report.to_json", "Report.save"]
    assert not_shown(names, manual) == ["Report.table", "Report.json"]
