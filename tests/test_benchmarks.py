"""Check that the benchmarks count and compare correctly. Nothing here is timed."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import contenders, parity
from benchmarks.speed import count_training_flops
from benchmarks.workload import Workload, write_random_model
from cnli_study.domain.runs import Execution
from cnli_study.domain.tasks import NLI
from cnli_study.model import cpu_attention, linear
from cnli_study.model.batches import build_batch_schedule
from cnli_study.model.classifier import Classifier
from cnli_study.model.predict import Predictor
from cnli_study.model.runtime import Runtime
from cnli_study.model.speed import CNLI_LENGTH_STATISTICS, generate_tokens
from cnli_study.model.step import TrainStep

TOKENS = generate_tokens(200, CNLI_LENGTH_STATISTICS, 50, NLI)
SCHEDULE = build_batch_schedule(200, 32, 2, seed=0)


@pytest.fixture
def model_directory(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    write_random_model(tmp_path, vocab_size=50, num_hidden_layers=3, **sizes)
    return tmp_path


def test_flop_count_matches_unpadded_step(model_directory, monkeypatch):
    monkeypatch.setattr(cpu_attention, "_MIN_LENGTH_RATIO", 1.0)
    # FlopCounterMode does not count oneDNN's operators.
    monkeypatch.setattr(linear, "uses_onednn", lambda _: False)
    classifier = Classifier.from_pretrained(model_directory, Runtime(Execution(), "fp32"), NLI)
    train_step = TrainStep(classifier, TOKENS, SCHEDULE, contenders.build_paper_recipe(32))
    with FlopCounterMode(display=False) as counter:
        train_step.run(0)
    expected = count_training_flops(classifier.model.config, TOKENS.lengths[SCHEDULE[0]], "cpu")
    assert counter.get_total_flops() == expected


def test_trainer_receives_scheduled_batches(model_directory, monkeypatch):
    batches, original_collate = [], contenders._collate_examples

    def record_batch(*arguments):
        batches.append(original_collate(*arguments))
        return batches[-1]

    monkeypatch.setattr(contenders, "_collate_examples", record_batch)
    contenders.train_with_trainer(
        contenders.BenchmarkCase(model_directory, Execution(), TOKENS, SCHEDULE[:, None]),
        lambda: None,
    )
    lengths = torch.stack([batch["attention_mask"].sum(1) for batch in batches])
    assert lengths.tolist() == TOKENS.lengths[SCHEDULE].tolist()


def has_parity(model_directory):
    workload = Workload(model_directory, "random", "generated", TOKENS, TOKENS)
    return all(result["agrees"] for result in parity.check_parity(workload, "cpu", step_count=6))


def test_parity_check_passes(model_directory):
    assert has_parity(model_directory)


def freeze_dropout_masks(original_method):
    return lambda *arguments: (torch.manual_seed(0), original_method(*arguments))


@pytest.mark.parametrize(
    ("patched_class", "method_name", "inject_fault"),
    [
        (TrainStep, TrainStep._run_static_step.__name__, lambda _original: lambda _self: None),
        (TrainStep, TrainStep._run_static_step.__name__, freeze_dropout_masks),
        (TrainStep, "load_state_dict", lambda _original: lambda _self, _state: None),
        (
            Predictor,
            Predictor.compute_logits.__name__,
            lambda original: lambda self: original(self) + 0.01,
        ),
    ],
    ids=["no update", "frozen dropout", "lost state", "shifted logits"],
)
def test_parity_check_detects_faults(
    model_directory, monkeypatch, patched_class, method_name, inject_fault
):
    faulty_method = inject_fault(getattr(patched_class, method_name))
    monkeypatch.setattr(patched_class, method_name, faulty_method)
    assert not has_parity(model_directory)


def test_gpu_without_bf16_is_checked_in_fp16(monkeypatch):
    monkeypatch.setattr("cnli_study.model.runtime.check_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert parity.list_precisions("cuda") == ["fp16", "fp32"]
    assert set(parity.list_precisions("cuda")) <= set(parity._TOLERANCES)
