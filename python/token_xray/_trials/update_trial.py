"""Runs a loop with its real updates, and tells the core's recorder what happens to the probe."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from token_xray import _core
from token_xray._support import troubles as _troubles
from token_xray._support.options import Options, precision
from token_xray._trials.trial import Trial, whole

# Settings that only an optimizer with a step size for each weight has.
_ADAPTIVE = {"betas", "eps", "etas"}


def _group_of(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> dict[str, Any] | None:
    groups = optimizer.param_groups
    return next((group for group in groups if any(p is weight for p in group["params"])), None)


def _not_plain_sgd(group: dict[str, Any], state: dict[str, Any]) -> _core.Cause | None:
    if _ADAPTIVE & group.keys():
        return _core.not_sgd()
    # Only the first step of plain momentum is the gradient itself.
    if group.get("momentum") and (group.get("nesterov") or state):
        return _core.momentum()
    return None


class UpdateTrial(Trial):
    """Lets each update happen, and puts the weights back before the next forward pass."""

    def __init__(
        self,
        operation: str,
        lengths: Iterable[int] | None,
        options: Options,
        updating: _core.LoopOptions,
        one_update: bool,
    ) -> None:
        layout = options.layout(operation, lengths)
        super().__init__(operation, layout, options, _core.shrink_for(updating))
        self._updating = updating
        self._recorder = _core.UpdateRecorder(
            self.batch, self.planted, self.loss, updating, options.tolerance, one_update
        )
        self._table, self._head = self._weights()[:2]
        # The rates at which the next update steps the embedding and the head, by their ids.
        self._rates: dict[int, float] = {}
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._keep_values()

    def run(self, body: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        result = super().run(body)
        self._look()
        if self._replaced():
            self._recorder.spoil(_troubles.replaced_parameters())
        return result

    def update(self) -> _core.Update:
        return self._recorder.update(self._conditions())

    def epoch(self) -> _core.Epoch:
        return self._recorder.epoch(self._conditions())

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        table, head = self._table, self._head
        if _group_of(optimizer, table) is not None:
            self._look()
        for weight in (table, head):
            if (group := _group_of(optimizer, weight)) is None:
                continue
            if "lr" in group:
                self._rates[id(weight)] = float(group["lr"])
            if trouble := _not_plain_sgd(group, optimizer.state.get(weight, {})):
                self._recorder.spoil(trouble)
            if id(table) in self._rates:
                rate = self._rates[id(table)]
                self._recorder.saw_rates(rate, self._rates.get(id(head), rate))
        if _group_of(optimizer, table) is not None:
            if self._clipped and not self._updating.clipping:
                self._recorder.spoil(_troubles.clipped_update())
            # The update has the clipped gradient, so that is the one to set beside it.
            self._clipped.clear()
            gradients = (self._array(self._gradient(weight, optimizer)) for weight in (table, head))
            self._recorder.saw_step(*gradients, self._conditions())

    def _array(self, tensor: torch.Tensor | None) -> Any:
        if tensor is None:
            return None
        return whole(tensor)[:, : self.planted.hidden].contiguous().numpy()

    def _conditions(self) -> _core.Conditions:
        head_changed = not torch.equal(whole(self._head), self._planted_weights[1])
        stored = precision(self._table.dtype)
        return _core.Conditions(
            self.read(None, None), stored, self._head.requires_grad, head_changed
        )

    def _replaced(self) -> bool:
        return (
            self.probe.table.weight is not self._table or self.probe.head.weight is not self._head
        )

    def _changed(self) -> bool:
        planted = self._planted_weights[0]
        return self._table.shape == planted.shape and not torch.equal(whole(self._table), planted)

    def _keep_values(self) -> None:
        """The loop may add parameters of its own, such as an adapter's."""
        for parameter in self.model.parameters():
            if id(parameter) not in self._values:
                self._values[id(parameter)] = parameter, parameter.detach().clone()

    def _look(self) -> None:
        """If the embedding has changed, reads that as an update and undoes it."""
        if not self._changed():
            return
        if self._noisy:
            self._recorder.spoil(_troubles.noisy_hidden_state())
        if self._clipped_early and not self._updating.clipping:
            self._recorder.add_finding(_troubles.clipped_early())
        self._recorder.saw_change(
            self._array(self._table), self._array(self._head), self._conditions()
        )
        with torch.inference_mode(False):
            embedding = torch.frombuffer(self._recorder.embedding(), dtype=torch.float64)
            self._planted_weights[0] = embedding.view(self._table.shape)
            self._values[id(self._table)] = self._table, self._planted_weights[0]
            # Through `data`, so that a graph which has saved a weight stays usable.
            for parameter, values in self._values.values():
                parameter.data.copy_(values)
        self._rates.clear()
        self.passes.clear()
        self._would_clip = self._clipped_early = False

    def _before_forward(self, module: Any, args: tuple[torch.Tensor, ...]) -> None:
        if module is not self.probe.table or not args:
            return
        if self._replaced():
            tied = self.probe.head.weight is self.probe.table.weight
            self._recorder.spoil(
                _troubles.tied_embeddings() if tied else _troubles.replaced_parameters()
            )
            return
        self._look()
        self._keep_values()
        if torch.is_grad_enabled():
            if trouble := self._trouble(self._weights()):
                self._recorder.spoil(trouble)
            self._recorder.saw_forward(args[0].flatten().tolist())

    def _saw_table_gradient(self, gradient: torch.Tensor) -> None:
        def at_the_end() -> None:
            if self._changed():
                self._recorder.saw_change_in_backward()

        self._recorder.saw_backward(self._array(gradient), None)
        if not self._changed():
            torch.autograd.Variable._execution_engine.queue_callback(at_the_end)

    def _saw_head_gradient(self, gradient: torch.Tensor) -> None:
        self._recorder.saw_backward(None, self._array(gradient))

    def _observing(self) -> ExitStack:
        hooks = super()._observing()
        hooks.enter_context(
            # A plain function, which a deep copy of the model shares and does not copy.
            self.probe.table.register_forward_pre_hook(
                lambda module, args: self._before_forward(module, args), prepend=True
            )
        )
        hooks.enter_context(self._table.register_hook(self._saw_table_gradient))
        hooks.enter_context(self._head.register_hook(self._saw_head_gradient))
        return hooks
