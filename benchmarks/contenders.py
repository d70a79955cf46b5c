"""The implementations that the speed benchmarks time.

Each calls `pause` before its first round and after every round, which stops its timer and lets
the next implementation run.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForSequenceClassification,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.utils import logging

from benchmarks.workload import select_rows
from cnli_study.base.files import read_json
from cnli_study.domain.runs import Execution, Recipe
from cnli_study.domain.tasks import NLI
from cnli_study.model.classifier import Classifier
from cnli_study.model.linear import has_onednn
from cnli_study.model.predict import Predictor
from cnli_study.model.runtime import DTYPES, Runtime
from cnli_study.model.step import TrainStep
from cnli_study.model.tokens import Tokens

PauseCallback = Callable[[], None]
# The input ids and the label index of one row.
Example = tuple[torch.Tensor, int]


@dataclass(frozen=True)
class BenchmarkCase:
    """The model, batches and settings on which an implementation is timed."""

    model_directory: Path
    execution: Execution
    tokens: Tokens
    # Row indices into `tokens`, of shape [rounds, batches per round, batch size].
    rounds: NDArray[np.int64]
    precision: str = "fp32"
    lora_rank: int = 0

    @property
    def batch_size(self) -> int:
        """The number of rows in each batch."""
        return int(self.rounds.shape[2])


def build_paper_recipe(batch_size: int, epochs: int = 20) -> Recipe:
    """Return a recipe with the paper's schedule, a learning rate of 2e-5 and seed 0."""
    return Recipe(2e-5, batch_size, 0, NLI.labels, epochs)


def _load_classifier(case: BenchmarkCase) -> Classifier:
    return Classifier.from_pretrained(
        case.model_directory, Runtime(case.execution, case.precision), NLI, case.lora_rank
    )


def train_with_train_step(case: BenchmarkCase, pause: PauseCallback) -> None:
    """Train on every round with this project's `TrainStep`."""
    schedule = case.rounds.reshape(-1, case.batch_size)
    train_step = TrainStep(
        _load_classifier(case), case.tokens, schedule, build_paper_recipe(case.batch_size)
    )
    pause()
    for step in range(train_step.step_count):
        train_step.run(step)
        if (step + 1) % case.rounds.shape[1] == 0:
            pause()


def predict_with_predictor(case: BenchmarkCase, pause: PauseCallback) -> None:
    """Predict every round with this project's `Predictor`, which forms its own batches."""
    classifier = _load_classifier(case)
    rounds = [select_rows(case.tokens, rows.ravel()) for rows in case.rounds]
    pause()
    for tokens in rounds:
        Predictor(tokens, classifier).compute_logits()
        pause()


def _build_examples(tokens: Tokens, rows: NDArray[np.int64]) -> list[Example]:
    input_ids = torch.from_numpy(tokens.input_ids)
    return [
        (input_ids[slice(*tokens.offsets[row : row + 2])], int(tokens.labels[row]))
        for row in rows.ravel()
    ]


def _collate_examples(examples: list[Example], pad_id: int = 1) -> dict[str, torch.Tensor]:
    """Return the inputs of a transformers model for `examples`, padded to the longest row."""
    rows, labels = zip(*examples, strict=True)
    input_ids = pad_sequence(list(rows), batch_first=True, padding_value=pad_id)
    mask = torch.arange(input_ids.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]
    return {"input_ids": input_ids, "attention_mask": mask.long(), "labels": torch.tensor(labels)}


def build_padded_batch(
    tokens: Tokens, rows: NDArray[np.int64], device: str
) -> dict[str, torch.Tensor]:
    """Return the padded inputs of a stock RoBERTa model for the indices `rows`, on `device`."""
    return {
        name: tensor.to(device)
        for name, tensor in _collate_examples(_build_examples(tokens, rows)).items()
    }


def _load_stock_model(case: BenchmarkCase) -> Any:
    """Load the model with only transformers and peft, under the same torch settings."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(case.execution.threads)
    if case.execution.device == "cuda":
        # `Runtime` disables cuDNN attention, and that speeds up the baselines too.
        torch.backends.cuda.enable_cudnn_sdp(False)
    model = AutoModelForSequenceClassification.from_pretrained(
        case.model_directory,
        num_labels=3,
        pad_token_id=read_json(case.model_directory / "source.json")["pad_id"],
        dtype=torch.bfloat16 if case.lora_rank and case.precision == "bf16" else torch.float32,
    )
    if case.lora_rank:
        from peft import LoraConfig, get_peft_model

        model.config.use_cache = False
        lora_options = {
            "r": case.lora_rank,
            "lora_alpha": 2 * case.lora_rank,
            "target_modules": "all-linear",
        }
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", **lora_options))
    return model.to(case.execution.device)


def _build_trainer(case: BenchmarkCase, output_directory: str) -> Any:
    """Return a `Trainer` that reads its dataset in order, and neither logs nor saves."""
    arguments = TrainingArguments(
        output_directory,
        per_device_train_batch_size=case.batch_size,
        per_device_eval_batch_size=case.batch_size,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=2e-5,
        warmup_steps=0.1,
        weight_decay=0.01,
        optim="adamw_torch_fused",
        bf16=case.precision == "bf16",
        fp16=case.precision == "fp16",
        use_cpu=case.execution.device == "cpu",
        remove_unused_columns=False,
        logging_nan_inf_filter=False,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    model = _load_stock_model(case)
    trainer = Trainer(
        model, arguments, lambda rows: _collate_examples(rows, model.config.pad_token_id)
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def train_with_trainer(case: BenchmarkCase, pause: PauseCallback) -> None:
    """Train on every round with the `Trainer` of transformers."""

    class RoundCallback(TrainerCallback):  # type: ignore[misc]
        """Calls `pause` before training and at the end of each round."""

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            pause()

        def on_step_end(self, _arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step % case.rounds.shape[1] == 0:
                pause()

    with tempfile.TemporaryDirectory() as output_directory:
        trainer = _build_trainer(case, output_directory)
        trainer.train_dataset = _build_examples(case.tokens, case.rounds)
        trainer.add_callback(RoundCallback())
        trainer.train()


def predict_with_trainer(case: BenchmarkCase, pause: PauseCallback) -> None:
    """Predict every round with the `Trainer` of transformers."""
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = _build_trainer(case, output_directory)
        rounds = [_build_examples(case.tokens, rows) for rows in case.rounds]
        pause()
        for examples in rounds:
            trainer.predict(examples)
            pause()


def predict_sorted_batches(case: BenchmarkCase, pause: PauseCallback) -> None:
    """Predict with the stock model, on batches that the caller has already sorted by length."""
    model, device = _load_stock_model(case).eval(), case.execution.device
    rounds = [[_build_examples(case.tokens, rows) for rows in batches] for batches in case.rounds]
    autocast = torch.autocast(device, DTYPES[case.precision], enabled=case.precision != "fp32")
    pause()
    for batches in rounds:
        with torch.inference_mode(), autocast:
            logits = [
                model(batch["input_ids"].to(device), batch["attention_mask"].to(device)).logits
                for batch in map(_collate_examples, batches)
            ]
        torch.cat(logits).cpu()
        pause()


def list_gemm_libraries(case: BenchmarkCase) -> list[str]:
    """Return the libraries that can multiply matrices on the case's device in its precision."""
    if case.execution.device == "cuda":
        return ["torch"]
    libraries = ["torch"]
    if has_onednn(DTYPES[case.precision]):
        libraries.append("oneDNN, packed weights")
    if case.precision == "fp32":
        libraries.append("numpy")
    return libraries


def multiply_matrices(
    case: BenchmarkCase,
    pause: PauseCallback,
    library: str,
    shape: tuple[int, int, int],
    repeat_count: int,
) -> None:
    """Multiply two random matrices with `library`, `repeat_count` times per round.

    `shape` is (M, K, N), for the product of an [M, K] and a [K, N] matrix.
    """
    torch.set_num_threads(case.execution.threads)
    row_count, inner_size, column_count = shape
    left, right, output = (
        torch.randn(size, device=case.execution.device, dtype=DTYPES[case.precision])
        for size in ((row_count, inner_size), (column_count, inner_size), (row_count, column_count))
    )
    multiply: Callable[[], object] = partial(torch.mm, left, right.T, out=output)
    if library == "numpy":
        multiply = partial(np.matmul, left.numpy(), right.numpy().T, out=output.numpy())
    elif library != "torch":
        # The oneDNN operator has no `out`, so it needs the allocator settings of `Runtime`.
        Runtime(case.execution, case.precision)
        packed = torch.ops.mkldnn._reorder_linear_weight(right, row_count)
        multiply = partial(torch.ops.mkldnn._linear_pointwise, left, packed, None, "none", [], "")
    pause()
    for _ in case.rounds:
        for _ in range(repeat_count):
            multiply()
        pause()
