"""python -m token_xray: the scenarios of unmodified libraries, in this interpreter."""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import BinaryIO

from token_xray import __version__, _core
from token_xray._scenarios import run, scenarios

_BAD_INPUT = 2


def _panels(only: str) -> list[_core.Panel]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    chosen, panels = scenarios(only), []
    for number, scenario in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {scenario.id}", file=sys.stderr, flush=True)
        with contextlib.redirect_stdout(sys.stderr):
            panels.append(run(scenario))
    return panels


def write_panels(only: str, out: BinaryIO) -> None:
    """What the token-xray command calls for --python. It judges the panels itself."""
    out.write(_core.export_json(_panels(only), {}).encode())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m token_xray",
        description="Checks the weight that the installed trainers give each token.",
        epilog="Exit status: 0 as expected, 1 a finding, 2 bad input or no reading.",
    )
    parser.add_argument("--version", action="version", version=f"token-xray {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    report = commands.add_parser("report", help="run the scenarios and print a table")
    report.add_argument("--json", action="store_true", help="print the export instead")
    report.set_defaults(out=None)
    export = commands.add_parser("export", help="run the scenarios and write JSON")
    export.add_argument("out", type=Path, metavar="OUT.json")
    for command in (report, export):
        command.add_argument("--only", default="*", metavar="GLOB", help="ids to run")
    return parser


def main() -> int:
    arguments = _parser().parse_args()
    try:
        if not scenarios(arguments.only):
            raise ValueError(f"no scenario's id matches '{arguments.only}'.")
        if arguments.out is not None:
            _core.require_writable(arguments.out)
        panels = _panels(arguments.only)
        if arguments.out is not None:
            _core.write_file(arguments.out, _core.export_json(panels, {}))
        elif arguments.json:
            print(_core.export_json(panels, {}), end="")
        else:
            colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
            print(_core.panel_table(panels, colour), end="")
            if len(panels) == 1:
                print(f"\n{panels[0].title}\n{_core.cause_lines(panels[0].causes)}", end="")
    except (ValueError, RuntimeError) as error:
        print(f"token-xray: {error}", file=sys.stderr)
        return _BAD_INPUT
    return _core.exit_status(panels)


if __name__ == "__main__":
    sys.exit(main())
