"""Dropout with masks from numpy, which samples them several times faster than torch on a CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Masks are built from the bit pattern of 1.0, because numpy has no bf16 type.
_BIT_PATTERN_OF_ONE: dict[torch.dtype, Any] = {
    torch.float32: np.int32(0x3F80_0000),
    torch.bfloat16: np.int16(0x3F80),
}
_UINT16_RANGE = 2**16


def uses_cpu_dropout(values: Tensor, module: nn.Dropout) -> bool:
    """Return whether `module` is training with a rate in (0, 1), and `values` is on the CPU."""
    return module.training and 0 < module.p < 1 and values.is_cpu


def sample_dropout_mask(values: Tensor, rate: float) -> tuple[Tensor, float]:
    """Return a 0/1 mask with the shape and dtype of `values`, and the scale that keeps the mean.

    The probability of a 0 is within 1/131,072 of `rate`.
    """
    element_count, threshold = values.numel(), min(round(rate * _UINT16_RANGE), _UINT16_RANGE - 1)
    # The seed comes from torch, so that torch's generator is the only random state to save.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((element_count + 3) // 4)
    mask = (bits.view(np.uint16)[:element_count] >= threshold) * _BIT_PATTERN_OF_ONE[values.dtype]
    return torch.from_numpy(mask).view(values.dtype).view(values.shape), 1 / (1 - rate)


def apply_dropout(values: Tensor, module: nn.Dropout, residual: Tensor | None = None) -> Tensor:
    """Return `module(values)`, plus `residual` if there is one.

    On a CPU the mask has the same rate as torch's, but comes from a different random stream.
    """
    if not uses_cpu_dropout(values, module):
        output: Tensor = module(values)
        return output if residual is None else output + residual
    mask, scale = sample_dropout_mask(values, module.p)
    return values * mask * scale if residual is None else residual.add(values * mask, alpha=scale)


class CpuDropout(nn.Dropout):
    """A drop-in replacement for `nn.Dropout` that is faster on a CPU."""

    def forward(self, values: Tensor) -> Tensor:
        """Apply dropout, with torch's implementation wherever numpy's does not apply."""
        if uses_cpu_dropout(values, self):
            return apply_dropout(values, self)
        return super().forward(values)


def use_cpu_dropout(model: nn.Module) -> None:
    """Convert every `nn.Dropout` in `model` to a `CpuDropout`, in place."""
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = CpuDropout
