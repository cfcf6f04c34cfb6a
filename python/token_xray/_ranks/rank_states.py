"""What is known about the ranks of a run, and the failure that follows from it."""

import traceback
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from token_xray import _core

POLL_SECONDS = 0.02


class RankFailure(RuntimeError):
    """A run on several ranks that did not finish.

    `rank` is the one to blame, `kind` is "threw", "died", "timed_out" or "out_of_step", and
    `output` is the end of what that rank printed. torchrun keeps the output itself.
    """

    __module__ = "token_xray"

    def __init__(self, message: str, kind: str, rank: int, output: str) -> None:
        super().__init__(message)
        self.kind, self.rank, self.output = kind, rank, output

    def __reduce__(self) -> tuple[Any, ...]:
        return RankFailure, (str(self), self.kind, self.rank, self.output)


@dataclass
class State:
    """As RankState in the core. `detail` is the result or what went wrong."""

    phase: str
    calls: int = 0
    detail: str = ""
    output: bytes = b""

    @staticmethod
    def of(error: BaseException, earlier_calls: int = 0) -> "State":
        words = "".join(traceback.format_exception_only(error)).strip()
        calls = collective_calls() - earlier_calls
        return State("threw", calls, words.encode(errors="replace").decode())

    @property
    def printed(self) -> str:
        return self.output.decode(errors="replace")

    @property
    def lost_a_peer(self) -> bool:
        return _core.lost_a_peer(self.for_core())

    def for_core(self) -> _core.RankState:
        detail = "" if self.phase == "finished" else self.detail
        return _core.RankState(_core.Phase[self.phase], self.calls, detail, self.printed)


def collective_calls() -> int:
    """How many this process has begun, in all its groups."""
    groups = list(dist.distributed_c10d._world.pg_map)
    return sum(g._get_sequence_number_for_group() for g in groups if g.name() in ("gloo", "nccl"))


def all_finished(operation: str, states: list[State], waited: float | None) -> bool:
    """Raises as soon as the states show a failure. `waited` is set once the time is up."""
    failure = _core.blame([state.for_core() for state in states], operation, waited)
    if failure is not None:
        message, kind, rank = failure
        raise RankFailure(message, kind.name, rank, states[rank].printed) from None
    return all(state.phase == "finished" for state in states)
