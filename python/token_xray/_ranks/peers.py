"""The other ranks of a program that runs under torch.distributed, as a measurement meets them.

States and readings travel through the job's store. In collectives they could pair up with those of
a step that is out of step.
"""

import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from token_xray import _core
from token_xray._ranks.rank_states import (
    POLL_SECONDS,
    RankFailure,
    State,
    all_finished,
    collective_calls,
)
from token_xray._ranks.reduction import Reduction

_measurements = itertools.count()


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def among_ranks() -> bool:
    return _in_group() and dist.get_world_size() > 1


def _one_of_several_processes() -> bool:
    return dist.is_available() and os.environ.get("WORLD_SIZE", "1") != "1"


@contextmanager
def _collective_timeout(seconds: float) -> Iterator[None]:
    """For the groups that exist, and those that are made meanwhile.

    Gloo's own timeout is half an hour. NCCL's is left alone, since it ends the process.
    """
    c10d, cpu = dist.distributed_c10d, torch.device("cpu")
    make_group = c10d._new_process_group_helper
    shortened = []

    def shorten() -> None:
        for group in c10d._world.pg_map:
            backend = group._get_backend(cpu) if cpu in group._device_types else None
            if isinstance(backend, dist.ProcessGroupGloo) and group not in shortened:
                shortened.append(group)
                stack.callback(backend._set_default_timeout, backend.options._timeout)
                backend._set_default_timeout(timedelta(seconds=seconds))

    def make_and_shorten(*args: Any, **kwargs: Any) -> Any:
        made = make_group(*args, **kwargs)
        shorten()
        return made

    with ExitStack() as stack, patch.object(c10d, "_new_process_group_helper", make_and_shorten):
        shorten()
        yield


class _Board:
    """One measurement's keys in the store. Every rank posts once in each round."""

    def __init__(self, operation: str) -> None:
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        prefix = f"token-xray-python/{restart}/{next(_measurements)}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        self._operation = operation
        self._rank, self._world = dist.get_rank(), dist.get_world_size()
        self._round = 0

    def post(self, state: State) -> None:
        self._round += 1
        self._store.set(self._key(self._rank), json.dumps([state.phase, state.calls, state.detail]))

    def exchange(self, own: State, allowed: float, unheard: str = "silent") -> list[str]:
        """Every rank's result in this round. Raises RankFailure if one has none."""
        patience = _core.GRACE_SECONDS
        try:
            self.post(own)
            results = self._collect(allowed, unheard)
            patience = allowed
            return results
        except dist.DistNetworkError as error:
            words = f"rank 0 of {self._world} gave no answer, and its store is gone: {error}"
            raise RankFailure(f"{self._operation}: {words}", "died", 0, "") from None
        finally:
            self._leave(patience)

    def _collect(self, allowed: float, unheard: str) -> list[str]:
        states = [State(unheard) for _ in range(self._world)]
        deadline = time.monotonic() + allowed
        while True:
            late = time.monotonic() > deadline
            for rank, state in enumerate(states):
                if state.phase == unheard and self._store.check([self._key(rank)]):
                    states[rank] = State(*json.loads(self._store.get(self._key(rank))))
                    if states[rank].lost_a_peer:
                        deadline = min(deadline, time.monotonic() + _core.GRACE_SECONDS)
            if all_finished(self._operation, states, allowed if late else None):
                return [state.detail for state in states]
            time.sleep(POLL_SECONDS)

    def _key(self, name: object) -> str:
        return f"{self._round}/{name}"

    def _leave(self, patience: float) -> None:
        """The store may end with rank 0, so that one leaves last."""
        deadline = time.monotonic() + patience
        with suppress(dist.DistError):
            left = self._store.add(self._key("left"), 1)
            while self._rank == 0 and left < self._world and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                left = self._store.add(self._key("left"), 0)


class Peers:
    """Keeps a measurement in step with the other ranks, if there are any, and compares them."""

    def __init__(self, operation: str, timeout: float) -> None:
        _core.require_timeout(operation, timeout)
        # Set where a launcher watches the ranks and merges their parts itself.
        self.supervised = False
        self._operation, self._timeout = operation, timeout
        self._reduction: Reduction | None = None
        self._board: _Board | None = None

    def run(self, body: Callable[[], Any], probe: Any, types: set[torch.dtype]) -> Any:
        """Calls the user's code. The types that gradients were reduced in join `types`."""
        __tracebackhide__ = True
        if not (_in_group() or _one_of_several_processes()):
            return body()
        self._reduction = Reduction(self._operation, probe, types)
        result, before = None, 0
        with ExitStack() as stack:
            if board := self._joined():
                startup = max(self._timeout, _core.STARTUP_SECONDS)
                board.exchange(State("finished"), startup, unheard="starting")
                before = collective_calls()
            if board or (_one_of_several_processes() and not self.supervised):
                stack.enter_context(_collective_timeout(self._timeout))
            try:
                with self._reduction.watching():
                    result = body()
                # The step may have started the process group itself.
                if not (board := self._joined()):
                    return result
                state = State("finished", collective_calls() - before)
            except BaseException as error:
                if not (board := self._joined()):
                    raise
                state = State.of(error, before)
                if not state.lost_a_peer:
                    with suppress(dist.DistError):
                        board.post(state)
                    raise
        board.exchange(state, self._timeout + _core.GRACE_SECONDS)
        return result

    def part(self, reading: _core.Reading, batch: _core.Batch, passes: list[list[int]]) -> str:
        if self._reduction is None:
            return _core.rank_part(reading, batch, passes, "", _core.Stepped.no)
        wrappers, stepped = self._reduction.wrappers(), self._reduction.stepped
        return _core.rank_part(reading, batch, passes, wrappers, stepped)

    def report(
        self, reading: _core.Reading, batch: _core.Batch, passes: list[list[int]]
    ) -> _core.Report:
        """The report of all ranks together, on each of them."""
        if parts := self.gathered(lambda: self.part(reading, batch, passes)):
            return _core.merge_ranks(self._operation, parts)
        if _one_of_several_processes():
            reading = _core.Reading(reading)
            reading.blind_spots += ["the other ranks, since no process group outlived the step"]
        return _core.make_report(reading)

    def gathered(self, part: Callable[[], str]) -> list[str]:
        """Every rank's part, or none if there are no other ranks."""
        if not (board := self._joined()):
            return []
        own = State("finished", detail=part())
        return board.exchange(own, self._timeout + _core.GRACE_SECONDS)

    def _joined(self) -> _Board | None:
        if self._board is None and not self.supervised and among_ranks():
            self._board = _Board(self._operation)
        return self._board
