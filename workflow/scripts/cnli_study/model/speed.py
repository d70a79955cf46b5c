"""Measure this machine's training and prediction throughput in a few seconds."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from cnli_study.domain.runs import Execution, Recipe
from cnli_study.domain.tasks import Task
from cnli_study.model.batches import build_batch_schedule
from cnli_study.model.classifier import Classifier
from cnli_study.model.memory import explain_model_out_of_memory
from cnli_study.model.predict import Predictor
from cnli_study.model.runtime import Runtime, list_usable_precisions
from cnli_study.model.step import TrainStep
from cnli_study.model.tokens import Tokens, encode_examples

# The mean and standard deviation of a sentence pair's length, in roberta-base tokens.
CNLI_LENGTH_STATISTICS, MNLI_LENGTH_STATISTICS = (27.7, 8.0), (39.5, 19.0)
_MEASUREMENT_SECONDS = 4
_MAX_STEPS = 200


@dataclass(frozen=True)
class Throughput:
    """A device's name, and its training and prediction throughput in rows per second."""

    device_name: str
    training_rows_per_second: float
    prediction_rows_per_second: float


def generate_tokens(
    row_count: int, length_statistics: tuple[float, float], vocabulary_size: int, task: Task
) -> Tokens:
    """Return rows of random tokens, with gamma-distributed lengths like those of real pairs.

    `length_statistics` is the mean and standard deviation of the lengths, in tokens.
    """
    rng = np.random.default_rng(0)
    mean, deviation = length_statistics
    lengths = rng.gamma((mean / deviation) ** 2, deviation**2 / mean, row_count)
    offsets = np.concatenate([[0], lengths.round().clip(6, 256).astype(np.int64).cumsum()])
    input_ids = rng.integers(5, vocabulary_size, offsets[-1])
    return Tokens(
        input_ids, np.zeros_like(input_ids), offsets, rng.integers(2, size=row_count), task
    )


def measure_throughput(
    model_directory: Path,
    recipe: Recipe,
    execution: Execution,
    examples: pd.DataFrame | None,
    task: Task,
) -> Throughput:
    """Train and predict briefly on a sample of `examples`, and return the throughput.

    If `examples` is None, use random rows with the lengths of the paper's corpora.

    Raises:
        StudyError: If the model cannot be trained with these settings, or memory runs out.
    """
    runtime = Runtime(
        execution, list_usable_precisions(execution.device, recipe.precision, model_directory)[0]
    )
    with explain_model_out_of_memory(runtime.precision, recipe.lora):
        classifier = Classifier.from_pretrained(model_directory, runtime, task, recipe.lora)
    row_count = 128 if execution.device == "cpu" else 8_192
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    if examples is None:
        vocabulary_size = tokenizer.get_vocab_size(with_added_tokens=False)
        train_tokens, test_tokens = (
            generate_tokens(row_count, length_statistics, vocabulary_size, task)
            for length_statistics in (CNLI_LENGTH_STATISTICS, MNLI_LENGTH_STATISTICS)
        )
        for tokens in (train_tokens, test_tokens):  # T5 and BART require an end token in each row.
            tokens.input_ids[tokens.offsets[1:] - 1] = tokenizer.encode("a").ids[-1]
    else:
        sample = examples.sample(min(row_count, len(examples)), random_state=0)
        max_length = min(512, classifier.metadata["max_length"])
        train_tokens = test_tokens = Tokens.from_table(
            encode_examples(sample, tokenizer, max_length, task)[0], task
        )

    schedule = build_batch_schedule(len(train_tokens), recipe.batch_size, _MAX_STEPS, seed=0)
    train_step = TrainStep(classifier, train_tokens, schedule, recipe)
    end_times: list[float] = []
    while len(end_times) < 2 or (
        len(end_times) < _MAX_STEPS and end_times[-1] - end_times[0] < _MEASUREMENT_SECONDS
    ):
        train_step.run(len(end_times))
        train_step.pop_loss_sum()  # This waits for the device to finish the step.
        end_times.append(time.perf_counter())
    Predictor(test_tokens, classifier).compute_logits()
    prediction_seconds = time.perf_counter() - end_times[-1]
    training_rate = recipe.batch_size / float(np.median(np.diff(end_times)))
    return Throughput(
        runtime.describe()["device"], training_rate, len(test_tokens) / prediction_seconds
    )
