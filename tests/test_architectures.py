"""Compare current architectures with stock transformers, which processes one row at a time."""

import json
from dataclasses import replace
from functools import cache
from itertools import pairwise, product

import numpy as np
import pytest
import sentencepiece
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from architectures import ARCHITECTURES, write_architecture
from cnli_study.base.errors import StudyError
from cnli_study.domain.runs import Execution
from cnli_study.domain.tasks import NLI
from cnli_study.model import memory
from cnli_study.model.batches import build_batch_schedule
from cnli_study.model.classifier import Classifier, get_trainable_state
from cnli_study.model.micro_batches import _CPU_OVERHEAD_TOKENS, split_micro_batches
from cnli_study.model.predict import Predictor
from cnli_study.model.runtime import Runtime, list_usable_precisions
from cnli_study.model.selection import CheckpointSelector
from cnli_study.model.step import TrainStep
from cnli_study.model.tokens import Tokens, encode_examples
from test_model import EXAMPLES, GOLD, RECIPE, fetch_local_model

pytestmark = pytest.mark.xdist_group("architectures")
SUPPORTED_MODEL_TYPES = [model_type for model_type in ARCHITECTURES if model_type != "t5gemma"]
# Repeating the premises makes the rows differ widely in length.
RAGGED_EXAMPLES = EXAMPLES.head(8).assign(
    premise=[premise * (1 + index % 4) for index, premise in enumerate(EXAMPLES["premise"][:8])]
)


@pytest.fixture(scope="module")
def get_model_directory(tmp_path_factory):
    """A cached function from a model type to the directory of a fetched tiny model."""
    root = tmp_path_factory.mktemp("architectures")
    return cache(
        lambda model_type: fetch_local_model(write_architecture(root / model_type, model_type))
    )


def load_classifier(
    model_directory, lora_rank=0, precision="fp32", examples=RAGGED_EXAMPLES, **execution
):
    """Return a seeded classifier and the tokens of `examples`."""
    torch.manual_seed(0)
    classifier = Classifier.from_pretrained(
        model_directory, Runtime(Execution(**execution), precision), NLI, lora_rank
    )
    table, _ = encode_examples(
        examples, Tokenizer.from_file(str(model_directory / "tokenizer.json")), 256, NLI
    )
    return classifier, Tokens.from_table(table, NLI)


def save_selected_checkpoint(classifier, tokens, model_directory, checkpoint):
    """Save the weights from a selector's snapshot, as a run does, and return `checkpoint`."""
    selector = CheckpointSelector(
        {"in_domain": Predictor(tokens, classifier)}, False, 9, "accuracy", NLI
    )
    selector.validate(classifier, 1, 0.0)
    classifier.save_checkpoint(checkpoint, selector.snapshots[1], model_directory)
    return checkpoint


def train_classifier(classifier, tokens, step_count=3, lr=1e-2):
    """Train on all eight rows in every step, and return the `TrainStep`."""
    train_step = TrainStep(
        classifier, tokens, build_batch_schedule(8, 8, step_count, 0), replace(RECIPE, lr=lr)
    )
    for step in range(step_count):
        train_step.run(step)
    return train_step


@pytest.mark.parametrize("model_type", SUPPORTED_MODEL_TYPES)
def test_logits_and_gradients_match_unbatched_rows(
    get_model_directory, model_type, tmp_path, monkeypatch
):
    model_directory = get_model_directory(model_type)
    classifier, tokens = load_classifier(model_directory)
    checkpoint = save_selected_checkpoint(classifier, tokens, model_directory, tmp_path / "saved")
    stock_model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(checkpoint),
        AutoTokenizer.from_pretrained(checkpoint),
    )
    expected_logits = torch.cat(
        [
            stock_model(**tokenizer(row.premise, row.hypothesis, return_tensors="pt")).logits
            for row in RAGGED_EXAMPLES.itertuples()
        ]
    )
    for loaded_classifier in (
        classifier,
        Classifier.from_checkpoint(checkpoint, classifier.runtime, NLI, model_directory),
    ):
        torch.testing.assert_close(
            torch.tensor(Predictor(tokens, loaded_classifier).compute_logits()),
            expected_logits,
            atol=1e-4,
            rtol=0,
        )

    torch.nn.functional.cross_entropy(expected_logits, GOLD[:8]).backward()
    monkeypatch.setitem(_CPU_OVERHEAD_TOKENS, "fp32", 8)
    train_step = TrainStep(classifier, tokens, np.arange(8)[None], RECIPE)
    assert 1 < len(train_step._split_batch(train_step._lengths[0])) < 8
    monkeypatch.setattr(classifier.model, "train", lambda: None)  # This keeps dropout disabled.
    monkeypatch.setattr(train_step, "_update_weights", lambda: None)
    train_step.run(0)
    if embedding := train_step._embedding:
        embedding.full_weight.grad = embedding.expand_rows(embedding.compact_weight.grad)
    actual_gradients, expected_gradients = (
        {name: parameter.grad for name, parameter in model.named_parameters()}
        for model in (classifier.model, stock_model)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("lora_rank", "precision"), [(0, "fp32"), (2, "bf16")])
def test_batch_dependent_model_is_rejected(get_model_directory, lora_rank, precision):
    with pytest.raises(
        StudyError, match=r"t5gemma \(T5Gemma.*different logits for a row in a padded batch"
    ):
        load_classifier(get_model_directory("t5gemma"), lora_rank, precision)


@pytest.mark.parametrize(
    ("model_type", "precision"),
    [*product(SUPPORTED_MODEL_TYPES, ["bf16"]), ("llama", "fp32"), ("t5", "fp32")],
)
def test_lora_checkpoint_reproduces_validated_logits(
    get_model_directory, model_type, precision, tmp_path
):
    model_directory = get_model_directory(model_type)
    classifier, tokens = load_classifier(model_directory, 2, precision)
    initial_logits = Predictor(tokens, classifier).compute_logits()
    train_classifier(classifier, tokens, lr=1e-3)
    checkpoint = save_selected_checkpoint(classifier, tokens, model_directory, tmp_path / "saved")
    reloaded = Classifier.from_checkpoint(
        checkpoint, classifier.runtime, NLI, model_directory, precision
    )
    validated_logits = Predictor(tokens, classifier).compute_logits()
    reloaded_logits = Predictor(tokens, reloaded).compute_logits()
    assert reloaded_logits.tolist() == validated_logits.tolist() != initial_logits.tolist()
    parameters = dict(classifier.model.named_parameters(remove_duplicate=False))
    assert all(
        parameters[name].requires_grad
        for name in get_trainable_state(classifier.model)
        if name in parameters
    )
    trainable_dtypes = {
        parameter.dtype for parameter in parameters.values() if parameter.requires_grad
    }
    frozen_dtypes = {
        parameter.dtype for parameter in parameters.values() if not parameter.requires_grad
    }
    assert trainable_dtypes == {torch.float32}
    assert (torch.bfloat16 in frozen_dtypes) == (precision == "bf16")


@pytest.mark.parametrize(("model_type", "lora_rank"), [("llama", 2), ("electra", 0), ("t5", 2)])
def test_low_memory_enables_checkpointing_without_changing_weights(
    get_model_directory, monkeypatch, model_type, lora_rank
):
    final_weights = []
    for free_bytes in (1e12, 1e3):
        monkeypatch.setattr(
            memory, "_measure_free_bytes", lambda _, free_bytes=free_bytes: free_bytes
        )
        classifier, tokens = load_classifier(get_model_directory(model_type), lora_rank)
        train_classifier(classifier, tokens)
        assert classifier.is_checkpointing == (free_bytes == 1e3)
        final_weights.append(get_trainable_state(classifier.model))
    torch.testing.assert_close(*final_weights)


def build_failing_forward(error, should_succeed=lambda classifier: False):
    """Return a `Classifier.compute_logits` that raises `error` unless `should_succeed` is true."""

    def compute_logits(self, batch, original=Classifier.compute_logits):
        if not should_succeed(self):
            raise error
        return original(self, batch)

    return compute_logits


def test_out_of_memory_step_retries_with_checkpointing(get_model_directory, monkeypatch):
    expected = train_classifier(*load_classifier(get_model_directory("llama"), 2)).pop_loss_sum()
    failing_forward = build_failing_forward(
        torch.OutOfMemoryError(), lambda classifier: classifier.is_checkpointing
    )
    monkeypatch.setattr(Classifier, "compute_logits", failing_forward)
    actual = train_classifier(*load_classifier(get_model_directory("llama"), 2)).pop_loss_sum()
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("error", "concurrency_key"),
    [
        (torch.OutOfMemoryError(), "jobs_per_gpu"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "jobs_per_gpu"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "threads_per_job"),
    ],
)
def test_out_of_memory_error_names_settings(
    get_model_directory, monkeypatch, error, concurrency_key
):
    classifier, tokens = load_classifier(get_model_directory("llama"))
    monkeypatch.setattr(Classifier, "compute_logits", build_failing_forward(error))
    with pytest.raises(StudyError, match=f"training. Set `micro_batch: 4`.*{concurrency_key}"):
        train_classifier(classifier, tokens)
    with pytest.raises(
        StudyError, match=f"predicting. Set `prediction_tokens: 2048`.*{concurrency_key}"
    ):
        Predictor(tokens, classifier).compute_logits()
    with (
        pytest.raises(StudyError, match=f"`lora: 8`.*{concurrency_key}"),
        memory.explain_model_out_of_memory("fp32", 0),
    ):
        raise error


@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.integers(0, 50), st.integers(1, 8))
def test_micro_batch_split_has_minimum_cost(lengths, overhead_tokens, max_rows):
    lengths = np.sort(lengths)[::-1]

    def compute_cost(boundaries):
        sizes = np.diff(boundaries)
        return (
            sum(overhead_tokens + sizes * lengths[boundaries[:-1]])
            if sizes.max() <= max_rows
            else np.inf
        )

    split_masks = product([0, 1], repeat=len(lengths) - 1)
    min_cost = min(
        compute_cost([0, *(np.flatnonzero(mask) + 1), len(lengths)]) for mask in split_masks
    )
    slices = split_micro_batches(lengths, overhead_tokens, max_rows)
    assert all(previous.stop == following.start for previous, following in pairwise(slices))
    assert compute_cost([0, *(micro_batch.stop for micro_batch in slices)]) == min_cost


def test_t5_encodes_literal_end_token_as_text(get_model_directory):
    examples = RAGGED_EXAMPLES.assign(
        hypothesis=["a </s> man</s>", *RAGGED_EXAMPLES["hypothesis"][1:]]
    )
    classifier, tokens = load_classifier(get_model_directory("t5"), examples=examples)
    assert (tokens.input_ids == 1).sum() == 2 * len(RAGGED_EXAMPLES)
    assert np.isfinite(Predictor(tokens, classifier).compute_logits()).all()


def test_deberta_v3_loads_from_sentencepiece_file(tmp_path):
    model_directory = write_architecture(tmp_path / "deberta", "deberta-v2")
    (model_directory / "tokenizer.json").unlink()
    (model_directory / "tokenizer_config.json").write_text(json.dumps({"vocab_type": "spm"}))
    special_tokens = {
        "pad_piece": "[PAD]",
        "bos_piece": "[CLS]",
        "eos_piece": "[SEP]",
        "unk_piece": "[UNK]",
    }
    with (model_directory / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*EXAMPLES["premise"], *EXAMPLES["hypothesis"]]), model_writer=file, vocab_size=70,
            pad_id=0, bos_id=1, eos_id=2, unk_id=3, minloglevel=2, **special_tokens,
        )  # fmt: skip
    _, tokens = load_classifier(fetch_local_model(model_directory))
    encode_text = sentencepiece.SentencePieceProcessor(str(model_directory / "spm.model")).encode
    expected = [
        1,
        *encode_text(RAGGED_EXAMPLES["premise"][0]),
        2,
        *encode_text(RAGGED_EXAMPLES["hypothesis"][0]),
        2,
    ]
    assert tokens.input_ids[: tokens.offsets[1]].tolist() == expected


@pytest.mark.parametrize(
    ("model_type", "expected"), [("t5", "fp32"), ("gemma3_text", "fp32"), ("electra", "fp16")]
)
def test_fp16_fallback_excludes_overflowing_models(
    get_model_directory, monkeypatch, model_type, expected
):
    """A GPU without bf16 uses fp16 only for models that were not pretrained in bf16."""
    monkeypatch.setattr("cnli_study.model.runtime.check_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    precisions = list_usable_precisions("cuda", "auto", get_model_directory(model_type))
    assert (precisions[0], "fp16" in precisions) == (expected, expected == "fp16")
