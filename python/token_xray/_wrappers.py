"""Which data-parallel wrapper a forward pass really went through."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_COMPRESSION = {"bf16_compress": torch.bfloat16, "fp16_compress": torch.float16}


def _sharded(model: Any) -> list[Any]:
    """The modules that fully_shard was applied to."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


class Wrappers:
    def __init__(self) -> None:
        self._seen: set[str] = set()

    def names(self) -> str:
        return " and ".join(sorted(self._seen)) or "no data-parallel wrapper"

    @contextmanager
    def watching(self, probe: Any, types: set[torch.dtype]) -> Iterator[None]:
        """Also adds to `types` those that a wrapper reduces in."""
        __tracebackhide__ = True

        def saw_forward(*_: Any) -> None:
            ddp = DistributedDataParallel._get_active_ddp_module()
            if ddp is not None and torch.is_grad_enabled():
                self._seen.add("DDP")
                hook = ddp._get_ddp_logging_data().get("comm_hook", "")
                types.update(dtype for name, dtype in _COMPRESSION.items() if name in hook)

        with probe.table.register_forward_pre_hook(saw_forward):
            yield
        for module in _sharded(probe.model):
            self._seen.add("FSDP2")
            types.update({module._get_fsdp_state()._mp_policy.reduce_dtype} - {None})
            # A last forward pass leaves gathered copies, without gradients, in the shards' place.
            module.reshard()
