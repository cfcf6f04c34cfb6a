"""The state that a rank reports about itself, and the exception for a rank that failed."""

import traceback
from typing import Literal

import torch.distributed as dist

from token_xray import _core

Kind = Literal["threw", "died", "timed_out", "out_of_step"]


class RankFailure(RuntimeError):
    """A run on several ranks that did not finish.

    `rank` is the one to blame, `kind` is "threw", "died", "timed_out" or "out_of_step", and
    `output` is the end of what that rank printed. torchrun keeps the output itself.
    """

    __module__ = "token_xray"

    def __init__(self, message: str, kind: Kind, rank: int, output: str) -> None:
        super().__init__(message)
        self.kind, self.rank, self.output = kind, rank, output

    def __reduce__(self) -> tuple[type["RankFailure"], tuple[str, Kind, int, str]]:
        return RankFailure, (str(self), self.kind, self.rank, self.output)


def collective_calls() -> int:
    """The number of collective calls that this process has begun, in all its groups."""
    groups = list(dist.distributed_c10d._world.pg_map)
    return sum(g._get_sequence_number_for_group() for g in groups if g.name() in ("gloo", "nccl"))


def state_after(error: BaseException, earlier_calls: int = 0) -> _core.RankState:
    words = "".join(traceback.format_exception_only(error)).strip()
    calls = collective_calls() - earlier_calls
    return _core.RankState(_core.Phase.threw, calls, words.encode(errors="replace").decode())
