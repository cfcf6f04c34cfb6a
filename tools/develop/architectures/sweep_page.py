"""The results of a sweep as Markdown."""

import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass

from checks import GRADIENT_GAP, LOGIT_GAP, Result

_METHOD = f"""\
Each causal-LM architecture is shrunk from its default config, with a few values set where that
is not enough to run it, and checked twice on a CPU, in float32.
Both checks are repeated without the probe, on the same shrunk model with ordinary random weights.

| check | the step | without the probe |
|---|---|---|
| weights | an unmodified Trainer makes one update from 4 right-padded micro-batches of 2, with \
labels equal to the input ids; it should be a token mean | the head's gradient against that of a \
token mean computed from the logits; a relative gap above {GRADIENT_GAP:g} is a fault |
| packing | three documents from `DataCollatorWithFlattening`, so restarting position ids and no \
mask, with `use_cache=False`; nothing should [leak](leaks.md) | the relative change of a \
document's logits when other tokens change; above {LOGIT_GAP:g} is a leak |

A failure says that this step is wrong for this class, which may never have promised to support it:
many classes take no position ids, some expect shifted labels, and BERT-like ones are causal only
with `is_decoder=True`, which is set here. Flash attention and fused recurrent kernels are not run,
and may keep documents apart where the CPU's code does not. Layers that a checkpoint's config turns
on are not covered, so give your own config to `xray` and `leaks`.
"""


@dataclass
class Row:
    name: str
    weights: Result
    packing: Result


def _cells(result: Result) -> str:
    if result.outcome == "not read":
        return "not read | " + result.plain
    says = ", ".join(f"`{cause}`" for cause in result.says.split(", ")) if result.says else "pass"
    doubt = "" if result.confirmed else "**unconfirmed**: "
    return f"{says} | {doubt}{result.plain}"


def _counts(name: str, results: list[Result]) -> str:
    kinds = Counter(r.outcome if r.outcome == "not read" or r.confirmed else "" for r in results)
    return f"| {name} | {kinds['pass']} | {kinds['fail']} | {kinds['']} | {kinds['not read']} |"


def markdown(rows: list[Row], versions: dict[str, str]) -> str:
    def is_clean(row: Row) -> bool:
        return all(r.outcome == "pass" and r.confirmed for r in (row.weights, row.packing))

    unread = defaultdict(list)
    for row in rows:
        results = {"weights": row.weights, "packing": row.packing}
        reasons = {what: r.says for what, r in results.items() if r.outcome == "not read"}
        if len(reasons) == 2 and row.weights.says == row.packing.says:
            reasons = {"both": row.weights.says}
        for what, reason in reasons.items():
            unread[what, reason].append(row.name)
    lines = [
        "# Architectures",
        "",
        f"{len(rows)} architectures, under "
        + ", ".join(f"{library} {release}" for library, release in versions.items())
        + ". This command writes the page:",
        "",
        "```sh",
        "tools/dev exec python tools/develop/architectures/sweep.py docs/architectures.md",
        "```",
        "",
        "| check | pass, confirmed | fail, confirmed | unconfirmed | not read |",
        "|---|---|---|---|---|",
        _counts("weights under accumulation", [row.weights for row in rows]),
        _counts("packing", [row.packing for row in rows]),
        "",
        "## Method",
        "",
        _METHOD,
        "## Both checks pass",
        "",
        textwrap.fill(
            ", ".join(row.name for row in rows if is_clean(row)) or "None",
            100,
            break_on_hyphens=False,
        ),
        "",
        "## All others",
        "",
        "| architecture | weights | without the probe | packing | without the probe |",
        "|---|---|---|---|---|",
        *(
            f"| {row.name} | {_cells(row.weights)} | {_cells(row.packing)} |"
            for row in rows
            if not is_clean(row)
            if row.weights.outcome != "not read" or row.packing.outcome != "not read"
        ),
        "",
        "## Not shrunk or not read",
        "",
        "| architectures | check | reason |",
        "|---|---|---|",
        *(f"| {', '.join(names)} | {what} | {why} |" for (what, why), names in unread.items()),
    ]
    return "\n".join(lines) + "\n"
