"""How a step on several ranks really reduced its gradient: by which wrapper, and in which types."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from token_xray import _core
from token_xray._probes.llama import Probe
from token_xray._ranks.rank_states import collective_calls
from token_xray._support.torch_hooks import Watcher, held_by, watching

_FLOATS = {torch.float16, torch.bfloat16, torch.float32}


def _fsdp_class(name: str) -> Any:
    """A step that has not imported FSDP cannot have used it."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), name, ())


class Reduction(Watcher):
    def __init__(self, operation: str, probe: Probe, types: set[torch.dtype]) -> None:
        """The types that gradients are reduced in will join `types`."""
        self.stepped = _core.Stepped.no
        self._operation, self._probe, self._types = operation, probe, types
        self._wrappers: set[str] = set()
        self._sharded: set[Any] = set()
        self._calls_before_update = 0

    def wrappers(self) -> str:
        return " and ".join(sorted(self._wrappers)) or "no data-parallel wrapper"

    @contextmanager
    def watching(self) -> Iterator[None]:
        __tracebackhide__ = True
        with watching(self), ExitStack() as stack:
            stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(self._saw))
            for name in dir(dist.ProcessGroup):
                if name.lstrip("_").startswith(("reduce", "allreduce")):
                    noting = self._noting_types(getattr(dist.ProcessGroup, name))
                    stack.enter_context(patch.object(dist.ProcessGroup, name, noting))
            yield
        # A last forward pass leaves gathered copies, without gradients, in the shards' place.
        for module in self._sharded:
            module.reshard()

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._calls_before_update = collective_calls()

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if any(parameter is self._probe.table.weight for parameter in held_by(optimizer)):
            alone = collective_calls() == self._calls_before_update
            self.stepped = _core.Stepped.alone if alone else _core.Stepped.with_collectives

    def _saw(self, module: Any, _: Any) -> None:
        table = self._probe.table
        in_ddp = DistributedDataParallel._get_active_ddp_module() is not None
        if in_ddp and module is table and torch.is_grad_enabled():
            self._wrappers.add("DDP")
        sharded, flattened = _fsdp_class("FSDPModule"), _fsdp_class("FullyShardedDataParallel")
        if isinstance(module, flattened) and table in module.modules():
            raise TypeError(
                f"{self._operation}: FullyShardedDataParallel (FSDP1) flattens the probe's "
                "parameters, so they cannot be read. Wrap the model with fully_shard or DDP."
            )
        if isinstance(module, sharded) and (
            table in module.modules() or module in self._probe.model.modules()
        ):
            self._wrappers.add("FSDP2")
            self._sharded.add(module)

    def _noting_types(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        # A count or a loss is smaller than this, and its type must not loosen the tolerance.
        row = self._probe.table.embedding_dim

        def noting(*args: Any, **kwargs: Any) -> Any:
            tensors = (t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
            self._types.update({t.dtype for t in tensors if t.numel() >= row} & _FLOATS)
            return collective(*args, **kwargs)

        return noting
