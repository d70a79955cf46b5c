"""Linear layers on a CPU, using the fastest library for the processor and precision."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from cnli_study.base import machine

# During prediction, this maps the first layer of a group to the group's weight and bias,
# concatenated, cast and laid out for matrix multiplication. Otherwise it is None.
_WEIGHT_CACHE: ContextVar[dict[nn.Linear, tuple[Tensor, Tensor | None]] | None]
_WEIGHT_CACHE = ContextVar("weight_cache", default=None)
# Above this fraction of nonzero gradient rows, copying them costs more than skipping zeros saves.
_MAX_NONZERO_FRACTION = 0.92


@cache
def has_onednn(dtype: torch.dtype) -> bool:
    """Return whether torch's oneDNN linear operators work for `dtype` on this processor.

    They are private to torch, so they can be absent from a release or reject the processor.
    """
    try:
        ones = torch.ones(1, 1, dtype=dtype)
        packed = torch.ops.mkldnn._reorder_linear_weight(ones, 1)
        return bool(torch.ops.mkldnn._linear_pointwise(ones, packed, None, "gelu", [], "none") > 0)
    except (AttributeError, RuntimeError, TypeError):
        return False


def uses_onednn(dtype: torch.dtype) -> bool:
    """Return whether linear layers in `dtype` call oneDNN directly.

    This depends on the processor and never on a timing, so that a resumed run rounds identically.
    In fp32, torch multiplies matrices with MKL, which uses AVX-512 only on Intel processors.
    """
    if dtype == torch.float32:
        return "avx512f" in machine.get_cpu_flags() and not machine.is_intel() and has_onednn(dtype)
    return machine.has_native_bf16() and has_onednn(dtype)


def _multiply_matrices(left: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ weight.T + bias`. In bf16, `F.linear` already uses oneDNN."""
    if left.dtype == torch.float32 and uses_onednn(left.dtype):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")
        return product
    return F.linear(left, weight, bias)


def _concatenate_weights(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Concatenate `weights` along dimension 0 and cast them to `dtype`, in at most one copy."""
    if len(weights) == 1:
        return weights[0].to(dtype)
    concatenated = torch.empty(sum(map(len, weights)), *weights[0].shape[1:], dtype=dtype)
    destinations = concatenated.split([len(weight) for weight in weights])
    for destination, weight in zip(destinations, weights, strict=True):
        destination.copy_(weight)
    return concatenated


def _find_nonzero_rows(gradient: Tensor) -> Tensor | None:
    """Return the indices of the nonzero rows, or None if selecting them would not save time.

    The gradient is zero for padding, and in the last layer for every token that the head ignores.
    """
    indices = ((gradient.amax(1) != 0) | (gradient.amin(1) != 0)).nonzero()[:, 0]
    return indices if 0 < len(indices) < _MAX_NONZERO_FRACTION * len(gradient) else None


class _FusedLinear(torch.autograd.Function):
    """Several linear layers applied to the same input, as one matrix multiplication."""

    @staticmethod
    def forward(
        context: Any, values: Tensor, bias: Tensor | None, is_padded: bool, *weights: Tensor
    ) -> Tensor:
        """Return the concatenated outputs for the [T, in] `values`, in the dtype of `values`."""
        weight = _concatenate_weights(weights, values.dtype)
        context.save_for_backward(values if any(context.needs_input_grad[3:]) else None, weight)
        context.weights, context.is_padded = weights, is_padded
        return _multiply_matrices(values, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the arguments of `forward`.

        A weight's gradient is None if it is not required, or was accumulated in place.
        """
        values, weight = context.saved_tensors
        needs_input_grad, needs_bias_grad, _, *needs_weight_grads = context.needs_input_grad
        row_count = len(gradient)
        # A frozen layer has only one multiplication to shorten, which does not offset the copies.
        nonzero_rows = (
            _find_nonzero_rows(gradient) if context.is_padded and any(needs_weight_grads) else None
        )
        if nonzero_rows is not None:
            gradient = gradient.index_select(0, nonzero_rows)
            values = values.index_select(0, nonzero_rows)
        weight_grads: Sequence[Tensor | None] = [None] * len(needs_weight_grads)
        accumulated_grad = context.weights[0].grad if needs_weight_grads == [True] else None
        if (
            accumulated_grad is not None
            and accumulated_grad.dtype == values.dtype
            and not uses_onednn(values.dtype)
        ):
            # A later micro-batch accumulates in place, in one pass over memory instead of three.
            accumulated_grad.addmm_(gradient.T, values)
        elif any(needs_weight_grads):
            # oneDNN copies a transposed left operand, so in fp32 the narrower matrix goes there.
            is_swapped = weight.dtype == torch.float32 and len(weight) > values.shape[1]
            fused_grad = (
                _multiply_matrices(values.T, gradient.T).T
                if is_swapped
                else _multiply_matrices(gradient.T, values.T)
            )
            weight_grads = [
                chunk.float() for chunk in fused_grad.split(list(map(len, context.weights)))
            ]
        input_grad = _multiply_matrices(gradient, weight.T) if needs_input_grad else None
        if input_grad is not None and nonzero_rows is not None:
            input_grad = input_grad.new_zeros(row_count, input_grad.shape[1]).index_copy_(
                0, nonzero_rows, input_grad
            )
        return input_grad, gradient.sum(0) if needs_bias_grad else None, None, *weight_grads


def _concatenate_biases(layers: Sequence[nn.Linear], dtype: torch.dtype) -> Tensor | None:
    biases: list[Tensor] = [layer.bias for layer in layers]
    return None if biases[0] is None else torch.cat(biases).to(dtype)


def apply_linear(values: Tensor, *layers: nn.Linear, gelu: bool = False) -> Tensor:
    """Return the outputs of `layers` for the CPU tensor `values`, joined on the last dimension.

    The result is in bf16 under autocast, and otherwise in fp32. With `gelu`, GELU is applied to it.
    """
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
    flat_values, weight_cache = values.flatten(0, -2).to(dtype), _WEIGHT_CACHE.get()
    if weight_cache is not None and layers[0] not in weight_cache:
        weight = _concatenate_weights([layer.weight for layer in layers], dtype)
        # Packing a weight that is already in bf16 would keep two copies of a frozen model.
        if dtype == torch.bfloat16 != layers[0].weight.dtype and uses_onednn(dtype):
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, len(flat_values))
        weight_cache[layers[0]] = (weight, _concatenate_biases(layers, dtype))
    if weight_cache is None:
        weights = (layer.weight for layer in layers)
        output = _FusedLinear.apply(
            flat_values, _concatenate_biases(layers, dtype), values.ndim > 2, *weights
        )
        output = F.gelu(output) if gelu else output
    elif uses_onednn(dtype):
        post_op: tuple[object, ...] = ("gelu", [], "none") if gelu else ("none", [], "")
        output = torch.ops.mkldnn._linear_pointwise(flat_values, *weight_cache[layers[0]], *post_op)
    else:
        output = F.linear(flat_values, *weight_cache[layers[0]])
        output = torch.ops.aten.gelu_(output) if gelu else output
    unflattened: Tensor = output.unflatten(0, values.shape[:-1])
    return unflattened


class CpuLinear(nn.Linear):
    """A drop-in replacement for `nn.Linear` that is faster on a CPU."""

    def forward(self, values: Tensor) -> Tensor:
        """Apply the layer, with torch's implementation for vectors and on other devices."""
        if values.is_cpu and values.ndim > 1:
            return apply_linear(values, self)
        return super().forward(values)


def use_cpu_linears(model: nn.Module) -> None:
    """Convert every `nn.Linear` in `model` to a `CpuLinear`, in place."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = CpuLinear


@contextmanager
def cache_weights() -> Iterator[None]:
    """Cast and pack each weight only once, for forward passes without gradients or updates."""
    reset_token = _WEIGHT_CACHE.set({})
    try:
        yield
    finally:
        _WEIGHT_CACHE.reset(reset_token)
