"""A trial whose updates really happen, so that they can be read from the change in the weights."""

import torch

from token_xray import _core
from token_xray._support.options import Options
from token_xray._support.torch_hooks import held_by
from token_xray._trials.probe_values import whole
from token_xray._trials.trial import Trial


class UpdateTrial(Trial):
    """Puts the probe's weights back only before the next forward pass."""

    def __init__(
        self, operation: str, layout: _core.Layout, options: Options, updating: _core.LoopOptions
    ) -> None:
        super().__init__(operation, layout, options, updating)
        # Each parameter by its id, with the values that it is to have in a forward pass.
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._keep_values()

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if any(parameter is self._table for parameter in held_by(optimizer)):
            self._undo_update()
        super().before_update(optimizer)

    def _put_back(self, kept: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """The new weights stay until the next forward pass."""

    def _end(self) -> None:
        self._undo_update()
        self.recorder.end(None, None, self._condition())

    def _changed(self) -> bool:
        planted = self._planted_weights[0]
        return self._table.shape == planted.shape and not torch.equal(whole(self._table), planted)

    def _keep_values(self) -> None:
        """The loop may add parameters of its own, such as an adapter's."""
        for parameter in self.model.parameters():
            if id(parameter) not in self._values and not hasattr(parameter, "to_local"):
                self._values[id(parameter)] = parameter, parameter.detach().clone()

    def _undo_update(self) -> None:
        """If the embedding has changed, reports that and puts the planted values back."""
        if not self._changed():
            return
        table, head = self._array(self._table), self._array(self._head)
        self.recorder.weights_moved(table, head, self._condition())
        with torch.inference_mode(False):
            embedding = torch.frombuffer(self.recorder.planted_embedding(), dtype=torch.float64)
            self._planted_weights[0] = embedding.view(self._table.shape)
            self._values[id(self._table)] = self._table, self._planted_weights[0]
            # Writing through `data` keeps a graph usable that has saved a parameter.
            for parameter, values in self._values.values():
                parameter.data.copy_(values)

    def _before_forward(self, ids: list[int]) -> None:
        self._undo_update()
        self._keep_values()
        if torch.is_grad_enabled():
            self.recorder.check_probe(self._condition())
        super()._before_forward(ids)

    def _saw_gradient(self, gradient: torch.Tensor, of_embedding: bool) -> torch.Tensor:
        def at_the_end() -> None:
            if self._changed():
                self.recorder.changed_in_backward()

        gradient = super()._saw_gradient(gradient, of_embedding)
        values = self._array(gradient)
        self.recorder.pass_gradient(*((values, None) if of_embedding else (None, values)))
        if of_embedding and not self._changed():
            torch.autograd.Variable._execution_engine.queue_callback(at_the_end)
        return gradient
