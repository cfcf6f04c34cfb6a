"""Tells a measurement what a step does in PyTorch: backward passes, clipping and updates.

The user's step makes its own optimizer, so the hooks are global. They exist only while some
measurement runs, and pass every call through.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from token_xray._support.process_state import Shared


class Watcher:
    """Override what you need. Calls come from every thread, for every optimizer and parameter."""

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer has its gradient, from its closure if it was given one."""

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer's step has returned."""

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        """A backward pass from these tensors is about to run."""

    def after_backward(self) -> None:
        """That pass has returned or raised."""

    def on_clip(self, parameters: list[torch.Tensor], max_norm: float, norm: Any) -> None:
        """These gradients, of this total norm, are about to be clipped."""


_watchers: list[Watcher] = []


def _tell(event: str, *arguments: Any) -> None:
    for watcher in list(_watchers):
        getattr(watcher, event)(*arguments)


class _Nesting(threading.local):
    """The optimizers whose steps are running. One that wraps or extends another is one update."""

    def __init__(self) -> None:
        self.optimizers: list[torch.optim.Optimizer] = []


_nesting = _Nesting()


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _nesting.optimizers.append(optimizer)
    if len(_nesting.optimizers) > 1:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _tell("before_update", optimizer)
        return None
    told = False

    def closure_then_tell(*inner: Any, **named: Any) -> Any:
        nonlocal told
        running = list(_nesting.optimizers)
        loss = closure(*inner, **named)
        _nesting.optimizers = running
        if not told:
            told = True
            _tell("before_update", optimizer)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_tell, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_tell}


def _after_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    del _nesting.optimizers[-1:]
    if not _nesting.optimizers:
        _tell("after_update", optimizer)


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _watched_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def watched(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # A step that threw never reached its post hook.
        _nesting.optimizers = []
        roots = tensors if isinstance(tensors, list | tuple) else [tensors]
        _tell("before_backward", [root for root in roots if isinstance(root, torch.Tensor)])
        try:
            return backward(tensors, *args, **kwargs)
        finally:
            _tell("after_backward")

    return watched


def _watched_clip(clip: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(clip)
    def watched(parameters: Any, max_norm: float, total_norm: Any, *args: Any, **kw: Any) -> Any:
        parameters = _listed(parameters)
        _tell("on_clip", parameters, float(max_norm), total_norm)
        return clip(parameters, max_norm, total_norm, *args, **kw)

    return watched


@contextmanager
def _hooking() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(_before_step))
        stack.enter_context(register_optimizer_step_post_hook(_after_step))
        for owner, name, wrap in (
            (torch.autograd, "backward", _watched_backward),
            # From PyTorch 2.6, clip_grad_norm_ ends in this function, however it was imported.
            (torch.nn.utils.clip_grad, "_clip_grads_with_norm_", _watched_clip),
            (torch.nn.utils, "clip_grads_with_norm_", _watched_clip),
        ):
            if hasattr(owner, name):
                stack.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
        yield


_hooked = Shared(_hooking)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    _nesting.optimizers = []
    with _hooked:
        _watchers.append(watcher)
        try:
            yield
        finally:
            _watchers.remove(watcher)


def held_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def types_in_graph(roots: list[torch.Tensor]) -> set[torch.dtype]:
    """The types that a backward pass from these tensors goes through."""
    seen = {root.grad_fn for root in roots if root.grad_fn is not None}
    waiting = list(seen)
    types: set[torch.dtype] = set()
    while waiting:
        node = waiting.pop()
        types.update(metadata.dtype for metadata in getattr(node, "_input_metadata", ()))
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)
    return types
