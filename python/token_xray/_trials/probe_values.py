"""The probe's tensors as the core takes them."""

from typing import Any

import torch

# Tokens of each forward pass that are searched for noise.
_NOISE_SAMPLE = 256


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """As float64 on the CPU. For a DTensor this is a collective, which every rank must call."""
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.to_dense().to("cpu", torch.float64)


def is_noisy(hidden: torch.Tensor, planted: torch.Tensor) -> bool:
    """Noise fills the zeros of a planted row. Dropout clears some values and scales the others.

    A mask that only clears rows is no noise, and neither is a temperature that only scales them.
    """
    rows = hidden.detach().reshape(-1, hidden.shape[-1])[:_NOISE_SAMPLE].cpu()
    filled = rows.count_nonzero(-1)
    if not torch.isin(filled[filled > 0], planted.count_nonzero(-1)).all():
        return True
    return bool((filled == 0).any() and rows.abs().max() > 1.001 * planted.abs().max())


def as_array(tensor: torch.Tensor | None, columns: int) -> Any:
    """The first columns of the whole tensor, as a numpy array."""
    return None if tensor is None else whole(tensor)[:, :columns].contiguous().numpy()


def sample_of(gradient: torch.Tensor | None, start: int, columns: int) -> Any:
    """A few columns of this rank's part of a gradient. It makes no collective call."""
    if gradient is None or gradient.dim() != 2:
        return None
    gradient = gradient.detach()
    local = gradient.to_local() if hasattr(gradient, "to_local") else gradient
    return as_array(local.to_dense()[:, start : start + columns], columns)
