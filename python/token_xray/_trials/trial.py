"""One run of a step on a planted probe: what every measurement of weights is built from."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import transformers

from token_xray import _core
from token_xray._probes.llama import Probe, llama_probe, planted_values
from token_xray._probes.own_architecture import own_probe
from token_xray._ranks.peers import Peers
from token_xray._results.report import Report
from token_xray._support import troubles as _troubles
from token_xray._support.options import Options, precision
from token_xray._support.process_state import undisturbed
from token_xray._support.torch_hooks import Watcher, held_by, types_in_graph, watching

Result = TypeVar("Result")
_HALF_TYPES = {torch.float16, torch.bfloat16}
# Tokens of each forward pass that are searched for noise.
_NOISE_SAMPLE = 256
_FULL_MODEL_TOKENS = 2048


@dataclass
class Update:
    """A reading, with the flat input ids of each forward pass that led to it."""

    reading: _core.Reading
    passes: list[list[int]]


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """As float64 on the CPU. For a DTensor this is a collective, which every rank must call."""
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.to_dense().to("cpu", torch.float64)


def _is_noisy(hidden: torch.Tensor, planted: torch.Tensor) -> bool:
    """Noise fills the zeros of a planted row. Dropout clears some values and scales the others.

    A mask that only clears rows is no noise, and neither is a temperature that only scales them.
    """
    rows = hidden.detach().reshape(-1, hidden.shape[-1])[:_NOISE_SAMPLE].cpu()
    filled = rows.count_nonzero(-1)
    if not torch.isin(filled[filled > 0], planted.count_nonzero(-1)).all():
        return True
    return bool((filled == 0).any() and rows.abs().max() > 1.001 * planted.abs().max())


class Trial(Watcher):
    """Reads the gradient that each optimizer step is given, and then puts the weights back."""

    def __init__(
        self,
        operation: str,
        layout: _core.Layout | _core.Batch,
        options: Options,
        shrink: float | None = None,
        make_probe: Callable[[_core.ProbeWeights], Probe] | None = None,
    ) -> None:
        self.options = options
        self.loss = options.loss(operation)
        self.peers = Peers(operation, options.timeout)
        self.batch = layout if isinstance(layout, _core.Batch) else _core.make_batch(layout)
        self.finder = _core.SequenceFinder(self.batch)
        stored, computed = options.stored, options.autocast or options.stored
        self.planted = _core.make_probe_weights(
            self.batch, precision(stored), precision(computed), shrink
        )
        with undisturbed():
            if make_probe is not None:
                self.probe = make_probe(self.planted)
            elif options.config is None:
                long = sum(self.batch.layout.lengths) > _FULL_MODEL_TOKENS
                self.probe = llama_probe(self.planted, stored, options.device, skip_layer=long)
            else:
                self.probe = own_probe(
                    operation, options.config, self.planted, stored, options.device
                )
        self.model = self.probe.model
        if options.autocast is not None:
            autocast = torch.autocast(torch.device(options.device).type, options.autocast)
            self.model.forward = autocast(self.model.forward)
        self.loss.model_logits = self.probe.model_logits
        self.loss.model_slope = self.probe.model_slope
        self.updates: list[Update] = []
        self.passes: list[list[int]] = []
        # Whether a backward pass has reached the probe since the last update.
        self.unapplied = False

        self._planted_weights = [whole(weight).clone() for weight in self._weights()]
        self._may_be_float16 = torch.float16 in (stored, computed)
        # transformers computes its norms and its loss in float32.
        self._types = {torch.float32, stored, computed}
        self._noisy = self._stepped = False
        # Whether this update was clipped hard enough to change a gradient that is not shrunk, and
        # whether a backward pass followed that.
        self._would_clip = self._clipped_early = False
        self._clipped: dict[int, float] = {}
        self._kept: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self._thread = threading.get_ident()

    def run(self, body: Callable[[], Result]) -> Result:
        """Calls the user's code with gradients on, and watches what it does to the probe."""
        __tracebackhide__ = True
        self._thread = threading.get_ident()
        with undisturbed(), watching(self), self._observing():
            return self.peers.run(body, self.probe, self._types)

    def read(self, embedding: torch.Tensor | None, head: torch.Tensor | None) -> _core.Reading:
        """Reads float64 tensors in the shape of the table and the head, as if their gradients."""
        hidden = self.planted.hidden
        stored = precision(self.probe.table.weight.dtype)
        reading = _core.read_gradients(
            self.batch,
            self.planted,
            self.loss,
            *(None if t is None else t[:, :hidden].contiguous().numpy() for t in (embedding, head)),
            stored,
            max(stored, *map(precision, self._types)),
            self.options.tolerance,
        )
        if self.passes and self.finder.complete:
            reading.split = [[self.finder.find(ids) for ids in self.passes]]
            reading.pass_positions = [len(ids) for ids in self.passes]
        reading.notes += self.probe.notes
        reading.blind_spots += self.probe.blind_spots
        reading.versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        return reading

    def read_now(self, optimizer: torch.optim.Optimizer | None = None) -> Update:
        """The probe's gradient as it is now; with an optimizer, the part that it is given."""
        weights = self._weights()
        table, head = weights[:2]
        gradients = [self._gradient(table, optimizer), self._gradient(head, optimizer)]
        trouble = self._trouble(weights)
        if trouble is not None:
            reading = _core.without_reading(self.read(None, None), trouble)
        else:
            reading = self.read(*gradients)
            if gradients[1] is None:
                reading.blind_spots += ["the frozen head's gradient"]
            if id(table) in self._clipped:
                factor = self._clipped[id(table)]
                reading.notes += [f"Clipping scaled the gradient by {factor:.3g}; this was undone."]
        if self._clipped_early:
            reading.findings += [_troubles.clipped_early()]
        return Update(reading, list(self.passes))

    def result(self) -> Update:
        """The reading of a step that should have made one update, or only a gradient."""
        if not self.updates:
            update = self.read_now()
            if self._stepped:
                trouble = _core.frozen_embedding()
                update.reading = _core.without_reading(self.read(None, None), trouble)
            return update
        reading = _core.as_one_update([update.reading for update in self.updates])
        if self.unapplied:
            reading.findings += [_core.gradient_never_applied()]
        return Update(reading, [ids for update in self.updates for ids in update.passes])

    def report(self, update: Update | None = None, objective: Any = None) -> Report:
        """Every reading becomes a report here. The default is `result()`."""
        update = update or self.result()
        return Report(self.peers.report(update.reading, self.batch, update.passes), objective)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        ours = set(map(id, self.model.parameters()))
        held = [parameter for parameter in held_by(optimizer) if id(parameter) in ours]
        self._kept[id(optimizer)] = [(parameter, parameter.detach().clone()) for parameter in held]
        self._stepped |= bool(held)
        if any(parameter is self.probe.table.weight for parameter in held):
            self.updates.append(self.read_now(optimizer))
            self.passes = []
            self.unapplied = self._would_clip = self._clipped_early = False

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        with torch.no_grad():
            for parameter, values in self._kept.pop(id(optimizer), []):
                parameter.copy_(values)

    def on_backward(self, roots: list[torch.Tensor]) -> None:
        if threading.get_ident() == self._thread:
            self._types |= types_in_graph(roots) & _HALF_TYPES

    def on_clip(self, parameters: list[torch.Tensor], max_norm: float, norm: Any) -> None:
        ours = {id(weight) for weight in self._weights()[:2]} & set(map(id, parameters))
        self._would_clip |= bool(ours) and float(norm) * self.planted.shrink > max_norm
        # The factor of torch.nn.utils.clip_grad_norm_, in the type that it is computed in.
        if ours and 0 < (factor := float(max_norm / (norm + 1e-6))) < 1:
            for key in ours:
                self._clipped[key] = self._clipped.get(key, 1.0) * factor

    def _weights(self) -> list[torch.Tensor]:
        probe = self.probe
        return [module.weight for module in (probe.table, probe.head, probe.norm, *probe.fixed)]

    def _gradient(self, weight: torch.Tensor, optimizer: Any) -> torch.Tensor | None:
        if optimizer is not None and not any(weight is held for held in held_by(optimizer)):
            return None
        if weight.grad is None:
            # A trainable head without a gradient is a head that the loss has left out.
            left_out = weight.requires_grad and weight is not self.probe.table.weight
            return torch.zeros(weight.shape, dtype=torch.float64) if left_out else None
        # A fused optimizer is handed the loss scale, and divides by it itself.
        scale = getattr(optimizer, "grad_scale", None)
        factor = self._clipped.get(id(weight), 1.0) * (1.0 if scale is None else float(scale))
        return whole(weight.grad) / factor

    def _trouble(self, weights: list[torch.Tensor]) -> _core.Cause | None:
        now = [whole(weight) for weight in weights]
        table, head = weights[:2]
        if table is head:
            return _troubles.tied_embeddings()
        if not table.requires_grad or table.shape != self._planted_weights[0].shape:
            return _core.frozen_embedding()
        if torch.float16 in self._types | {table.dtype} and not self._may_be_float16:
            return _troubles.undeclared_float16()
        if not all(map(torch.equal, now, self._planted_weights)):
            return _core.weights_changed()
        return _troubles.noisy_hidden_state() if self._noisy else None

    def _observing(self) -> ExitStack:
        """Hooks the probe. A deep copy of it keeps the hooks, so each checks whose call it sees."""
        table, norm, head = self.probe.table, self.probe.norm, self.probe.head
        embedding, gain, _ = planted_values(self.planted)
        planted = {norm: embedding, head: embedding * gain / self.planted.shrink}

        def saw_ids(module: Any, args: tuple[torch.Tensor, ...]) -> None:
            if module is not table or not args:
                return
            ids = args[0].flatten().tolist()
            if max(ids, default=0) >= self.batch.vocab:
                raise ValueError(_troubles.foreign_id(max(ids), self.batch.vocab))
            if torch.is_grad_enabled():
                self.passes.append(ids)

        def saw_backward(gradient: torch.Tensor) -> None:
            self.unapplied = True
            self._clipped.clear()
            self._clipped_early |= self._would_clip

        def saw_hidden(module: Any, args: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            if module not in planted or not args or not output.requires_grad:
                return
            self._noisy |= _is_noisy(args[0], planted[module])
            self._types |= {output.dtype} & _HALF_TYPES
            if module is norm:
                output.register_hook(saw_backward)

        hooks = ExitStack()
        hooks.enter_context(table.register_forward_pre_hook(saw_ids))
        for module in planted:
            hooks.enter_context(module.register_forward_hook(saw_hidden))
        return hooks
