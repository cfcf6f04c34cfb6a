"""Keeps a measurement in step with the other ranks of a program under torch.distributed."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist

from token_xray import _core
from token_xray._probes.llama import Probe
from token_xray._ranks.rank_states import collective_calls, state_after
from token_xray._ranks.reduction import Reduction

_Result = TypeVar("_Result")


def _in_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def among_ranks() -> bool:
    return _in_group() and dist.get_world_size() > 1


def _one_of_several_processes() -> bool:
    return dist.is_available() and os.environ.get("WORLD_SIZE", "1") != "1"


@contextmanager
def _collective_timeout(seconds: float) -> Iterator[None]:
    """Sets the timeout of the Gloo groups that exist, and of those that are made meanwhile.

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


class Peers:
    """Keeps a measurement in step with the other ranks, if there are any, and compares them."""

    def __init__(self, operation: str, timeout: float) -> None:
        _core.require_timeout(operation, timeout)
        # True where a launcher supervises the ranks and merges their parts itself.
        self.supervised = False
        self._operation, self._timeout = operation, timeout
        self._reduction: Reduction | None = None
        self._exchange: _core.RankExchange | None = None

    def run(self, body: Callable[[], _Result], probe: Probe, types: set[torch.dtype]) -> _Result:
        """Calls the user's code. The dtypes that gradients were reduced in are added to `types`."""
        __tracebackhide__ = True
        if not (_in_group() or _one_of_several_processes()):
            return body()
        self._reduction = Reduction(self._operation, probe, types)
        before = 0
        with ExitStack() as stack:
            if exchange := self._joined():
                exchange.arrive()
                before = collective_calls()
            if exchange or (_one_of_several_processes() and not self.supervised):
                stack.enter_context(_collective_timeout(self._timeout))
            try:
                with self._reduction.watching():
                    result = body()
                # The step may have started the process group itself.
                if not (exchange := self._joined()):
                    return result
                state = _core.RankState(_core.Phase.finished, collective_calls() - before)
            except BaseException as error:
                if not (exchange := self._joined()):
                    raise
                state = state_after(error, before)
                if not state.lost_a_peer:
                    exchange.abandon(state)
                    raise
        # This raises RankFailure unless every rank, this one included, has a result.
        exchange.finish(state)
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
        if not (exchange := self._joined()):
            return []
        return exchange.finish(_core.RankState(_core.Phase.finished, detail=part()))

    def _joined(self) -> _core.RankExchange | None:
        if self._exchange is None and not self.supervised and among_ranks():
            rules = _core.run_rules(self._operation, dist.get_world_size(), self._timeout)
            store = dist.distributed_c10d._get_default_store()
            self._exchange = _core.exchange_through(store, rules, dist.get_rank())
        return self._exchange
