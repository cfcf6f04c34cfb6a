"""Where each sequence's loss sent its gradient, and the check on it."""

import os
from typing import Any

from token_xray import _core
from token_xray._results.report import raise_failure


class LeakReport:
    """Every size is a gradient norm over the norm that reached the sequence itself.

    Right code gives exactly 0. Without a reading, all sizes are NaN.
    """

    def __init__(self, core: _core.LeakReport) -> None:
        self._core = core

    @property
    def lengths(self) -> list[int]:
        """Tokens in each sequence that the step was given."""
        return self._core.lengths

    @property
    def matrix(self) -> list[list[float]]:
        """[i][j]: from sequence i's loss into sequence j, declared or not.

        The diagonal is 1, or 0 for a sequence that sent no gradient.
        """
        return self._core.matrix

    @property
    def future(self) -> list[float]:
        """Per sequence: from its loss into its own later tokens."""
        return self._core.future

    @property
    def padding(self) -> list[float]:
        """Per sequence: from its loss into padding."""
        return self._core.padding

    @property
    def max_leak(self) -> float:
        """The largest leak of the three kinds, leaving out what was declared."""
        return self._core.max_leak

    @property
    def reach(self) -> int:
        """How many tokens before its own start a sequence's loss reaches, at most, undeclared."""
        return self._core.reach

    @property
    def token_map(self) -> list[list[float]]:
        """[t][u]: from the loss at token t into token u. Empty unless it was asked for."""
        return self._core.token_map

    @property
    def unrestarted_positions(self) -> list[int]:
        """The packed sequences whose position ids go on from the sequence before."""
        return self._core.unrestarted_positions

    @property
    def passes(self) -> int:
        """The most gated backward passes that went through any one forward pass."""
        return self._core.passes

    @property
    def notes(self) -> list[str]:
        """How the measurement was made."""
        return self._core.notes

    def table(self) -> str:
        """The matrix; for many sequences, those that leak most."""
        return self._core.table()

    def check_no_leak(self) -> Any:
        """The verdict, with `passed`, `outcome`, `causes`, `blind_spots` and `message`."""
        return _core.check_no_leak(self._core)

    def assert_no_leak(self) -> Any:
        """Raises AssertionError unless there is a reading and `max_leak` is exactly 0."""
        __tracebackhide__ = True
        verdict = self.check_no_leak()
        if not verdict.passed:
            raise_failure(verdict.message, lambda: _core.leak_panel(self._core))
        return verdict

    def to_json(self) -> str:
        """Versioned JSON, the same as the C++ library reads and writes."""
        return self._core.to_json()

    @staticmethod
    def from_json(json: str) -> "LeakReport":
        return LeakReport(_core.LeakReport.from_json(json))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the JSON whole or not at all."""
        self._core.save(path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "LeakReport":
        return LeakReport(_core.LeakReport.load(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return LeakReport.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return str(self._core)

    def __str__(self) -> str:
        return "\n".join([repr(self), self.table().rstrip(), *(f"Note: {n}" for n in self.notes)])
