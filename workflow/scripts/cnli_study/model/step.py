"""One optimiser step, written without host synchronisation so that a CUDA graph can replay it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from numpy.typing import NDArray
from torch import Tensor, nn

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.domain.runs import Recipe
from cnli_study.model.batches import (
    BatchShape,
    DeviceTokens,
    compute_exact_shape,
    compute_static_shape,
)
from cnli_study.model.classifier import Classifier, get_trainable_state
from cnli_study.model.compact_embedding import CompactEmbedding, supports_compact_embedding
from cnli_study.model.cuda_graph import CudaGraphRunner
from cnli_study.model.memory import explain_out_of_memory, needs_checkpointing
from cnli_study.model.micro_batches import estimate_micro_batch_overhead, split_micro_batches
from cnli_study.model.tokens import Tokens


def compute_lr_factor(step: int, step_count: int, warmup_fraction: float) -> float:
    """Return the learning rate multiplier of linear warm-up followed by linear decay to 0.

    `step` counts from 0, as in transformers.
    """
    warmup_steps = int(step_count * warmup_fraction)
    if step < warmup_steps:
        return step / warmup_steps
    return (step_count - step) / (step_count - warmup_steps)


def _group_parameters(parameters: list[nn.Parameter], weight_decay: float) -> list[Json]:
    """Return optimiser groups that exempt biases and normalisation gains from weight decay."""
    # They are identified as the vectors, because their names differ between architectures.
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
    return [
        {"params": matrices, "weight_decay": weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]


def _supports_grad_scale(device: torch.device) -> bool:
    """Return whether fused AdamW on `device` divides gradients by its `grad_scale` attribute.

    The attribute is not a public interface of torch. This check draws no random numbers.
    """

    def compute_update(gradient: float, **attributes: Tensor) -> Tensor:
        parameter = nn.Parameter(torch.zeros(1, device=device))
        parameter.grad = torch.full_like(parameter, gradient)
        # With a small `eps`, the first update would not depend on the gradient's magnitude.
        optimizer = torch.optim.AdamW(
            [parameter], lr=torch.ones((), device=device), eps=1.0, fused=True
        )
        vars(optimizer).update(attributes)
        optimizer.step()
        return parameter.detach()

    try:
        scaled_update = compute_update(4.0, grad_scale=torch.tensor(4.0, device=device))
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return torch.equal(scaled_update, compute_update(1.0))


class TrainStep:
    """Runs the AdamW steps of one fine-tune, and owns the optimiser's state."""

    def __init__(
        self, classifier: Classifier, tokens: Tokens, schedule: NDArray[np.int64], recipe: Recipe
    ) -> None:
        """Prepare to train on `schedule`, the [steps, batch size] row indices into `tokens`.

        Raises:
            StudyError: If `forward: graph` is incompatible with the model or other settings.
        """
        runtime = classifier.runtime
        self.classifier = classifier
        self.step_count = len(schedule)
        self._recipe = recipe
        self._scaler = runtime.scaler
        self._device_tokens = DeviceTokens(tokens, runtime.device)
        # Without padding, splitting a batch by length saves nothing, so its overhead is infinite.
        self._overhead_tokens = math.inf
        if not classifier.is_padding_free:
            self._overhead_tokens = estimate_micro_batch_overhead(
                runtime, classifier.model.num_parameters()
            )
            descending_order = np.argsort(-tokens.lengths[schedule], axis=1, kind="stable")
            schedule = np.take_along_axis(schedule, descending_order, axis=1)
        self._lengths = self._device_tokens.host_lengths[schedule]
        self._schedule = torch.as_tensor(schedule, device=runtime.device)
        self._parameters = [
            parameter for parameter in classifier.model.parameters() if parameter.requires_grad
        ]
        self._embedding: CompactEmbedding | None = None
        if (
            runtime.device.type == "cpu"
            and not self._scaler
            and supports_compact_embedding(classifier.model)
        ):
            embedding = self._embedding = CompactEmbedding(
                classifier.model.get_input_embeddings(), tokens.input_ids
            )
            self._parameters = [
                embedding.compact_weight if parameter is embedding.full_weight else parameter
                for parameter in self._parameters
            ]
        self._micro_batch_size = min(
            runtime.execution.micro_batch or recipe.batch_size, recipe.batch_size
        )
        # A CUDA graph replays fixed addresses, so per-step values are written into these tensors.
        self._batch_rows = self._schedule[0].clone()
        self._lr = torch.zeros((), device=runtime.device)
        self._loss_sum = torch.zeros((), device=runtime.device)
        self._optimizer = torch.optim.AdamW(
            _group_parameters(self._parameters, recipe.weight_decay),
            lr=self._lr,
            betas=(0.9, 0.999),
            eps=1e-8,
            fused=True,
            capturable=runtime.device.type == "cuda" and runtime.execution.forward == "graph",
        )
        self._uses_grad_scale = runtime.device.type == "cpu" and _supports_grad_scale(
            runtime.device
        )
        self.static_shape = (
            self._choose_static_shape() if runtime.execution.forward == "graph" else None
        )
        self._graph_runner = CudaGraphRunner(self._run_static_step, runtime.device)
        if not classifier.is_padding_free:
            # Memory is estimated for the batches with the longest row and the most tokens.
            largest_batches = (
                self._lengths[self._lengths[:, 0].argmax()],
                self._lengths[self._lengths.sum(axis=1).argmax()],
            )
            max_token_count = max(
                len(lengths[micro_batch]) * lengths[micro_batch.start]
                for lengths in largest_batches
                for micro_batch in self._split_batch(lengths)
            )
            if needs_checkpointing(classifier.model, max_token_count, runtime):
                classifier.enable_gradient_checkpointing()

    def _split_batch(self, lengths: NDArray[np.int64]) -> list[slice]:
        """Return the micro-batches of a batch with these row lengths, as slices of its rows."""
        if math.isfinite(self._overhead_tokens):
            return split_micro_batches(lengths, self._overhead_tokens, self._micro_batch_size)
        return [
            slice(start, start + self._micro_batch_size)
            for start in range(0, len(lengths), self._micro_batch_size)
        ]

    def _choose_static_shape(self) -> BatchShape:
        """Return the batch shape to capture, or raise `StudyError` if a graph is unsupported."""
        is_unsplit = self._micro_batch_size == self._recipe.batch_size
        if not (self.classifier.is_padding_free and is_unsplit and self._scaler is None):
            raise StudyError(
                "`forward: graph` needs a BERT or RoBERTa model, bf16 or fp32, and no "
                "`micro_batch` or `lora`. Set `forward: auto`."
            )
        return compute_static_shape(self._lengths)

    def run(self, step: int) -> None:
        """Update the weights on the schedule's batch number `step`, counted from 0.

        A batch that fits `static_shape` runs through the graph runner, and any other runs eagerly.

        Raises:
            StudyError: If memory runs out, and gradient checkpointing cannot prevent that.
        """
        if not self.classifier.model.training:
            self.classifier.model.train()
        self._lr.fill_(
            self._recipe.lr * compute_lr_factor(step, self.step_count, self._recipe.warmup)
        )
        self._batch_rows.copy_(self._schedule[step])
        lengths = self._lengths[step]
        if self._micro_batch_size > 1:
            hint = f"Set `micro_batch: {self._micro_batch_size // 2}`, which retrains nothing"
        else:
            hint = "Lower `max_length`" if self._recipe.lora else "Set `lora: 8`"
        with explain_out_of_memory("training", hint):
            if self.static_shape and self.static_shape.can_contain(compute_exact_shape(lengths)):
                self._graph_runner()
                return
            while not self._try_accumulate_batch(lengths):
                self._optimizer.zero_grad()
            self._update_weights()

    def _try_accumulate_batch(self, lengths: NDArray[np.int64]) -> bool:
        """Accumulate the gradients of every micro-batch, and return whether that succeeded.

        If GPU memory runs out and gradient checkpointing can be enabled, enable it and return
        False, so that the caller discards the partial gradients and retries.
        """
        previous_loss_sum = self._loss_sum.clone()
        try:
            for micro_batch in self._split_batch(lengths):
                with self._collect_embedding_gradient():
                    self._accumulate_gradients(
                        self._batch_rows[micro_batch], compute_exact_shape(lengths[micro_batch])
                    )
        except torch.OutOfMemoryError:
            is_automatic = self.classifier.runtime.execution.gradient_checkpointing is None
            if self.static_shape or not (
                is_automatic and self.classifier.enable_gradient_checkpointing()
            ):
                raise
            self._loss_sum.copy_(previous_loss_sum)
            return False
        return True

    def _run_static_step(self) -> None:
        """Run a complete step in `static_shape`. This is the function that the graph captures."""
        assert self.static_shape
        with self._collect_embedding_gradient():
            self._accumulate_gradients(self._batch_rows, self.static_shape)
        self._update_weights()

    def _collect_embedding_gradient(self) -> AbstractContextManager[None]:
        """Return the context for a backward pass, which is a no-op without a compact embedding."""
        return self._embedding.collect_gradient() if self._embedding else nullcontext()

    def _accumulate_gradients(self, table_rows: Tensor, shape: BatchShape) -> None:
        """Run one micro-batch forward and backward, for its share of the batch's mean loss."""
        batch = self._device_tokens.build_batch(table_rows, shape)
        logits = self.classifier.compute_logits(batch)
        loss = F.cross_entropy(logits, batch.labels, reduction="sum") / self._recipe.batch_size
        (self._scaler.scale(loss) if self._scaler else loss).backward()
        self._loss_sum += loss.detach()

    def _clip_gradients(self) -> None:
        """Limit the global norm of the gradients in the next update to the recipe's `clip_norm`."""
        max_norm = self._recipe.clip_norm
        if self._scaler or not self._lr.is_cpu:
            nn.utils.clip_grad_norm_(self._parameters, max_norm, foreach=True)
            return
        gradients = [
            parameter.grad.flatten() for parameter in self._parameters if parameter.grad is not None
        ]
        norm = torch.stack([gradient @ gradient for gradient in gradients]).sum().sqrt()
        divisor = (norm / max_norm).clamp(min=1)
        if self._uses_grad_scale:
            # Fused AdamW divides the gradients by `grad_scale` as it reads them. That is intended
            # for loss scaling, and clipping through it saves one pass over the gradients.
            vars(self._optimizer)["grad_scale"] = divisor
            return
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad.div_(divisor)

    def _update_weights(self) -> None:
        """Clip the accumulated gradients, apply AdamW, and clear the gradients."""
        if self._scaler:
            self._scaler.unscale_(self._optimizer)
        self._clip_gradients()
        if self._scaler:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        else:
            self._optimizer.step()
        self._optimizer.zero_grad()
        if self._embedding:
            self._embedding.update_full_weight(1 - float(self._lr) * self._recipe.weight_decay)

    def pop_loss_sum(self) -> float:
        """Return the sum of the step losses since the last call. This waits for the device."""
        loss_sum = self._loss_sum.item()
        self._loss_sum.zero_()
        return loss_sum

    def _resize_moments(
        self, moments: Json, resize: Callable[[CompactEmbedding, Tensor], Tensor]
    ) -> Json:
        """Return the optimiser state `moments`, with `resize` applied to the embedding's tensors.

        Moments are saved at the size of the full embedding, so that a run can resume with or
        without a compact embedding.
        """
        if not self._embedding:
            return moments
        parameters = [
            parameter for group in self._optimizer.param_groups for parameter in group["params"]
        ]
        return {
            index: {
                name: resize(self._embedding, tensor) if tensor.ndim else tensor
                for name, tensor in state.items()
            }
            if parameters[int(index)] is self._embedding.compact_weight
            else state
            for index, state in moments.items()
        }

    def state_dict(self) -> Json:
        """Return the trainable weights, the loss sum, and the optimiser, scaler and RNG states."""
        is_cuda = self._lr.is_cuda
        return {
            "model": get_trainable_state(self.classifier.model),
            "moments": self._resize_moments(
                self._optimizer.state_dict()["state"], CompactEmbedding.expand_rows
            ),
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "loss_sum": self._loss_sum,
            "random": torch.cuda.get_rng_state() if is_cuda else torch.get_rng_state(),
        }

    def load_state_dict(self, state: Json) -> None:
        """Restore a state that `state_dict` returned, including torch's global RNG state."""
        self.classifier.model.load_state_dict(
            {**self.classifier.model.state_dict(), **state["model"]}
        )
        if self._embedding:
            self._embedding.compact_weight.detach().copy_(
                self._embedding.select_rows(self._embedding.full_weight)
            )
        moments = self._resize_moments(state["moments"], CompactEmbedding.select_rows)
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": moments})
        for group in self._optimizer.param_groups:
            group["lr"] = self._lr  # Loading replaced the shared tensor with a copy.
        if self._scaler:
            self._scaler.load_state_dict(state["scaler"])
        self._loss_sum.copy_(state["loss_sum"])
        (torch.cuda.set_rng_state if self._lr.is_cuda else torch.set_rng_state)(state["random"])
