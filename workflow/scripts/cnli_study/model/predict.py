"""Compute the logits of a token table, once per distinct row, in batches of similar length."""

import numpy as np
import torch
from numpy.typing import NDArray

from cnli_study.domain.tasks import Task
from cnli_study.model.batches import DeviceTokens, compute_exact_shape
from cnli_study.model.classifier import Classifier
from cnli_study.model.linear import cache_weights
from cnli_study.model.memory import explain_out_of_memory
from cnli_study.model.tokens import Tokens

# These sizes amortise reading the weights on a CPU, and launching the kernels on a GPU.
_TOKENS_PER_BATCH = {"cpu": 4_096, "cuda": 65_536}
# The embedding size that `_TOKENS_PER_BATCH` applies to.
_REFERENCE_EMBEDDING_SIZE = 768
# The rows of a padded batch should be longer than this fraction of its longest row.
_MIN_LENGTH_RATIO = 0.85


def _find_first_occurrences(tokens: Tokens) -> NDArray[np.int64]:
    """Return, for each row, the index of the first row with the same input and type ids."""
    first_indices: dict[bytes, int] = {}
    id_pairs = np.stack([tokens.input_ids, tokens.type_ids], axis=1).astype(np.int32)
    spans = zip(tokens.offsets[:-1], tokens.offsets[1:], strict=True)
    return np.array(
        [
            first_indices.setdefault(id_pairs[start:end].tobytes(), row_index)
            for row_index, (start, end) in enumerate(spans)
        ]
    )


def _choose_packed_batch_size(descending_lengths: NDArray[np.int64], max_tokens: int) -> int:
    """Return how many leading rows fit into `max_tokens` without padding."""
    return int((descending_lengths.cumsum() <= max_tokens).sum())


def _choose_padded_batch_size(descending_lengths: NDArray[np.int64], max_tokens: int) -> int:
    """Return how many leading rows to pad into one batch of at most `max_tokens`.

    Much shorter rows are deferred to the next batch, unless this one is under a quarter full.
    """
    width = int(descending_lengths[0])
    max_rows = max_tokens // width
    return max(
        int((descending_lengths[:max_rows] > _MIN_LENGTH_RATIO * width).sum()), max_rows // 4
    )


class Predictor:
    """Computes a classifier's logits on one token table.

    The batches are planned once, because a validation set is predicted many times.
    """

    def __init__(self, tokens: Tokens, classifier: Classifier) -> None:
        runtime = classifier.runtime
        self._classifier = classifier
        self.labels, self.task = tokens.labels, tokens.task
        self._device_tokens = DeviceTokens(tokens, runtime.device)
        # A wider model needs more memory per token, so it gets smaller batches.
        embedding_size = classifier.model.get_input_embeddings().weight.shape[-1]
        default_max_tokens = _TOKENS_PER_BATCH[runtime.device.type] // max(
            1, embedding_size // _REFERENCE_EMBEDDING_SIZE
        )
        self._max_tokens = runtime.execution.prediction_tokens or default_max_tokens
        distinct_rows, inverse = np.unique(_find_first_occurrences(tokens), return_inverse=True)
        descending_order = np.argsort(-tokens.lengths[distinct_rows], kind="stable")
        self._output_indices = np.argsort(descending_order)[inverse]
        sorted_rows = distinct_rows[descending_order]
        lengths = tokens.lengths[sorted_rows]
        device_rows = torch.as_tensor(sorted_rows, device=runtime.device)
        is_padded = not (classifier.is_padding_free and runtime.device.type == "cpu")
        choose_batch_size = _choose_padded_batch_size if is_padded else _choose_packed_batch_size
        self._batches = []
        start = 0
        while start < len(sorted_rows):
            end = start + max(
                1, choose_batch_size(lengths[start : start + self._max_tokens], self._max_tokens)
            )
            self._batches.append((device_rows[start:end], compute_exact_shape(lengths[start:end])))
            start = end

    def compute_logits(self) -> NDArray[np.float32]:
        """Put the model in evaluation mode, and return [rows, labels] logits in the table's order.

        Raises:
            StudyError: If memory runs out.
        """
        self._classifier.model.eval()
        hint = f"Set `prediction_tokens: {max(1, self._max_tokens // 2)}`, which retrains nothing"
        memory_context = explain_out_of_memory("predicting", hint)
        with torch.inference_mode(), cache_weights(), memory_context:
            batch_logits = [
                self._classifier.compute_logits(self._device_tokens.build_batch(*batch))
                for batch in self._batches
            ]
        logits: NDArray[np.float32] = torch.cat(batch_logits).cpu().numpy()[self._output_indices]
        return logits


def predict_labels(
    logits: NDArray[np.float32], gold: NDArray[np.int64], task: Task
) -> NDArray[np.int64]:
    """Return the label with the highest logit in each row, as an index into `task.all_labels`.

    If the `gold` indices use a merged label, such as non-entailment, so do the predictions.
    """
    predictions: NDArray[np.int64] = np.array(task.map_label_codes(gold))[logits.argmax(axis=1)]
    return predictions
