"""Compare the optimised code paths with the stock forward pass and a standard training loop."""

import copy
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    get_linear_schedule_with_warmup,
)

from cnli_study.base import machine
from cnli_study.base.errors import StudyError
from cnli_study.data.synthetic import generate_synthetic_table
from cnli_study.domain.model_source import read_model_source
from cnli_study.domain.runs import Execution, Recipe
from cnli_study.domain.tasks import NLI
from cnli_study.model import linear, padding_free
from cnli_study.model.attention import _build_padded_attention
from cnli_study.model.batches import (
    BatchShape,
    DeviceTokens,
    build_batch_schedule,
    compute_exact_shape,
    compute_static_shape,
)
from cnli_study.model.classifier import Classifier
from cnli_study.model.dropout import apply_dropout
from cnli_study.model.fetch import run_fetch_model_job
from cnli_study.model.gpu_compatibility import check_gpu
from cnli_study.model.predict import Predictor, predict_labels
from cnli_study.model.runtime import Runtime
from cnli_study.model.step import TrainStep, _supports_grad_scale
from cnli_study.model.tokens import Tokens, encode_examples
from fake_cuda_graph import install_fake_cuda_graph
from tiny import DATA, write_model

EXAMPLES = generate_synthetic_table(DATA["test.tsv"]).head(40).assign(id="")
GOLD = torch.tensor([NLI.labels.index(label) for label in EXAMPLES["label"]])
RECIPE = Recipe(1e-2, 8, 0, NLI.labels, 2, 0.2, 0.1, 1.0, 100, 100, "fp32")
CPU = torch.device("cpu")


def fetch_local_model(source_directory, **options):
    """Run the fetch job on a local model, and return the directory of the copy."""
    spec = {
        "model": str(source_directory),
        "sha256": "x",
        "task": "nli",
        "output": f"{source_directory}-fetched",
    }
    run_fetch_model_job({**spec, "allow_pickle": False, "trust_remote_code": False, **options})
    return source_directory.with_name(f"{source_directory.name}-fetched")


def load_classifier(model_directory, precision="fp32", dropout_rate=0.0, **execution):
    """Return a seeded classifier and the tokens of `EXAMPLES`."""
    torch.manual_seed(0)
    classifier = Classifier.from_pretrained(
        model_directory, Runtime(Execution(**execution), precision), NLI
    )
    for module in classifier.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = dropout_rate
    table, _ = encode_examples(
        EXAMPLES, Tokenizer.from_file(str(model_directory / "tokenizer.json")), 256, NLI
    )
    return classifier, Tokens.from_table(table, NLI)


def copy_stock_model(classifier):
    """Return a copy of the classifier's model that uses torch's own linear layers."""
    model = copy.deepcopy(classifier.model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.__class__ = torch.nn.Linear
    return model


def build_stock_inputs(model_directory, rows, **options):
    """Return the `rows` of `EXAMPLES`, tokenised and padded by transformers."""
    examples = EXAMPLES.iloc[rows]
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    texts = list(examples["premise"]), list(examples["hypothesis"])
    return tokenizer(*texts, padding=True, return_tensors="pt", **options)


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    """The directory of a fetched tiny model, by model type."""
    root = tmp_path_factory.mktemp("model_types")
    model_types = ("bert", "roberta", "xlm-roberta", "distilbert")
    return {
        model_type: fetch_local_model(write_model(root / model_type, model_type))
        for model_type in model_types
    }


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "distilbert"])
@pytest.mark.parametrize("layout", ["ragged", "with filler", "equal lengths"])
@pytest.mark.parametrize("attention", ["bucketed", "padded"])
def test_logits_and_gradients_match_stock_model(
    model_directories, monkeypatch, model_type, layout, attention
):
    if attention == "padded":  # This is the implementation that a GPU uses.
        monkeypatch.setattr(padding_free, "build_attention", _build_padded_attention)
    classifier, tokens = load_classifier(model_directories[model_type])
    assert classifier.is_padding_free == (model_type != "distilbert")
    stock_model = copy_stock_model(classifier)
    rows = (
        np.flatnonzero(tokens.lengths == tokens.lengths[0])
        if layout == "equal lengths"
        else np.arange(9)
    )
    shape = compute_exact_shape(tokens.lengths[rows])
    if layout == "with filler":
        shape = BatchShape(shape.token_count + 37, shape.width + 5)
    batch = DeviceTokens(tokens, CPU).build_batch(torch.tensor(rows), shape)
    assert (len(set(batch.lengths)) == 1) == (layout == "equal lengths")

    actual = classifier.compute_logits(batch)
    expected = stock_model(**build_stock_inputs(model_directories[model_type], rows)).logits
    torch.testing.assert_close(actual, expected)
    with torch.inference_mode():
        torch.testing.assert_close(classifier.compute_logits(batch), expected)
    for logits in (actual, expected):
        torch.nn.functional.cross_entropy(logits, GOLD[rows]).backward()
    for parameter, stock_parameter in zip(
        classifier.model.parameters(), stock_model.parameters(), strict=True
    ):
        torch.testing.assert_close(parameter.grad, stock_parameter.grad)


# The CPU flags of each processor, and whether it is made by Intel.
PROCESSORS = {
    "AMD with bf16": ({"avx512f", "avx512_bf16"}, False),
    "Intel with AVX-512": ({"avx512f"}, True),
    "AVX2": ({"avx2"}, False),
}


@pytest.fixture(params=[*PROCESSORS, "no private operators"])
def processor(request, monkeypatch):
    """Simulate each processor, and a torch build without oneDNN operators. Yield the name."""
    flags, is_intel = PROCESSORS.get(request.param, PROCESSORS["AMD with bf16"])
    monkeypatch.setattr(machine, "get_cpu_flags", lambda: flags)
    monkeypatch.setattr(machine, "is_intel", lambda: is_intel)
    if request.param not in PROCESSORS:
        monkeypatch.setattr(torch.ops, "mkldnn", None)
    linear.has_onednn.cache_clear()
    yield request.param
    linear.has_onednn.cache_clear()


def test_processor_determines_precision_and_library(processor):
    assert Runtime(Execution(), "auto").precision == ("fp32" if "AVX" in processor else "bf16")
    assert linear.uses_onednn(torch.float32) == (processor == "AMD with bf16")


@pytest.mark.parametrize("model_type", ["roberta", "distilbert"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_rounding_error_is_comparable_to_stock(model_directories, processor, model_type, precision):
    """The error against fp64 is under three times the stock model's, on every processor."""
    classifier, tokens = load_classifier(model_directories[model_type], precision)
    inputs = build_stock_inputs(model_directories[model_type], range(40))

    def collect_logits_and_gradients(model, logits):
        torch.nn.functional.cross_entropy(logits.double(), GOLD).backward()
        return logits.detach(), torch.cat(
            [parameter.grad.flatten() for parameter in model.parameters()]
        )

    fp64_model, stock_model = copy_stock_model(classifier).double(), copy_stock_model(classifier)
    fp64_outputs = collect_logits_and_gradients(fp64_model, fp64_model(**inputs).logits)
    with torch.autocast("cpu", enabled=precision == "bf16"):
        logits = stock_model(**inputs).logits
    stock_outputs = collect_logits_and_gradients(stock_model, logits)
    batch = DeviceTokens(tokens, CPU).build_batch(
        torch.arange(40), compute_exact_shape(tokens.lengths)
    )
    actual_outputs = collect_logits_and_gradients(
        classifier.model, classifier.compute_logits(batch)
    )
    predictor_logits = torch.tensor(Predictor(tokens, classifier).compute_logits())
    for actual, stock, exact in [
        *zip(actual_outputs, stock_outputs, fp64_outputs, strict=True),
        (predictor_logits, stock_outputs[0], fp64_outputs[0]),
    ]:
        assert (actual - exact).norm() < 3 * (stock - exact).norm()


def test_training_mode_gradients_match_evaluation_mode(model_directories):
    # This rate drops nothing, but still selects the CPU dropout code in attention and elsewhere.
    classifier, tokens = load_classifier(model_directories["roberta"], dropout_rate=1e-12)
    batch = DeviceTokens(tokens, CPU).build_batch(
        torch.arange(20), compute_exact_shape(tokens.lengths[:20])
    )
    gradients = []
    for is_training in (False, True):
        classifier.model.train(is_training).zero_grad()
        classifier.compute_logits(batch).square().sum().backward()
        gradients.append([parameter.grad for parameter in classifier.model.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "module_name", ["embeddings", "attention.self", "attention.output", "0.output"]
)
def test_dropout_noise_matches_stock_model(model_directories, module_name):
    standard_deviations = []
    for forward in ("auto", "stock"):
        classifier, tokens = load_classifier(model_directories["bert"], forward=forward)
        for name, module in classifier.model.train().named_modules():
            if name.endswith(f"{module_name}.dropout"):
                module.p = 0.1
        rows = torch.zeros(3000, dtype=torch.long)
        batch = DeviceTokens(tokens, CPU).build_batch(
            rows, compute_exact_shape(tokens.lengths[rows])
        )
        with torch.no_grad():
            standard_deviations.append(classifier.compute_logits(batch).std(dim=0))
    torch.testing.assert_close(*standard_deviations, rtol=0.1, atol=0)


def test_dropout_rate_scale_and_seeding():
    ones, module = torch.ones(1001, 999), torch.nn.Dropout(0.1)
    torch.manual_seed(0)
    first, second = apply_dropout(ones, module), apply_dropout(ones, module)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.001)
    assert first.max() == pytest.approx(1 / 0.9)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.0005)
    torch.manual_seed(0)
    assert torch.equal(apply_dropout(ones, module), first)


def train_reference(model, model_directory, schedule):
    """Train `model` in place with a standard PyTorch loop that implements `RECIPE`."""

    def is_decay_exempt(name):
        return name.endswith("bias") or "LayerNorm" in name or "layer_norm" in name

    parameters = list(model.named_parameters())
    groups = [
        {
            "params": [parameter for name, parameter in parameters if not is_decay_exempt(name)],
            "weight_decay": 0.1,
        },
        {
            "params": [parameter for name, parameter in parameters if is_decay_exempt(name)],
            "weight_decay": 0.0,
        },
    ]
    optimizer = torch.optim.AdamW(groups, lr=RECIPE.lr)
    scheduler = get_linear_schedule_with_warmup(optimizer, 2, len(schedule))
    model.train()
    for rows in schedule:
        model(**build_stock_inputs(model_directory, rows), labels=GOLD[rows]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def assert_weights_close(model, reference_model):
    for name, expected in reference_model.state_dict().items():
        # The true gradient of a key bias is 0, and Adam amplifies its rounding noise.
        if not name.endswith(("key.bias", "k_lin.bias")):
            torch.testing.assert_close(model.state_dict()[name].cpu(), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "execution"),
    [
        ("bert", {}),
        ("roberta", {}),
        ("distilbert", {}),
        ("roberta", {"micro_batch": 3}),
        ("roberta", {"forward": "graph"}),
    ],
)
def test_trained_weights_match_reference_loop(model_directories, model_type, execution):
    classifier, tokens = load_classifier(model_directories[model_type], **execution)
    reference_model = copy_stock_model(classifier)
    schedule = build_batch_schedule(len(tokens), 8, 10, seed=0)
    train_step = TrainStep(classifier, tokens, schedule, RECIPE)
    if train_step.static_shape:
        token_counts = tokens.lengths[schedule].sum(axis=1)
        train_step.static_shape = replace(
            train_step.static_shape, token_count=int(np.median(token_counts))
        )
        assert token_counts.min() < train_step.static_shape.token_count < token_counts.max()
    for step in range(10):
        train_step.run(step)
    train_reference(reference_model, model_directories[model_type], schedule)
    assert_weights_close(classifier.model, reference_model)


REQUIRES_CUDA = pytest.mark.skipif(
    not torch.cuda.is_available(),
    reason="No CUDA device is visible. conftest.py hides GPUs, so run `pytest --noconftest tests/test_model.py -k cuda`.",
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=REQUIRES_CUDA)])
def test_graph_replay_matches_reference_loop(model_directories, monkeypatch, device):
    """The graph is captured once, and its replays read the current batch and learning rate.

    The CPU case uses `FakeCudaGraph`, and the CUDA case uses torch's real graph.
    """
    if device == "cpu":
        install_fake_cuda_graph(monkeypatch)
        # A compact embedding reads the learning rate on the host, and is never used on a GPU.
        monkeypatch.setattr("cnli_study.model.step.supports_compact_embedding", lambda _: False)
    classifier, tokens = load_classifier(
        model_directories["roberta"], device=device, forward="graph"
    )
    reference_model = copy_stock_model(classifier).cpu()
    schedule = build_batch_schedule(len(tokens), 8, 10, seed=0)
    # The batch of step 6 exceeds the static shape, so it runs eagerly between two replays.
    schedule[6] = np.argsort(tokens.lengths)[-8:]
    train_step = TrainStep(classifier, tokens, schedule, RECIPE)
    token_count = int(tokens.lengths[schedule[6]].sum()) - 1
    train_step.static_shape = replace(train_step.static_shape, token_count=token_count)
    train_step._graph_runner._is_cuda = True
    assert train_step._optimizer.defaults["capturable"] == (device == "cuda")

    # Python code runs during warm-up, capture and eager steps, but not during a replay.
    forward_steps, replay_steps = [], []
    original_replay = torch.cuda.CUDAGraph.replay

    def record_replay(graph):
        replay_steps.append(step)
        original_replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_replay)
    classifier.model.classifier.register_forward_hook(lambda *_: forward_steps.append(step))
    for step in range(10):
        train_step.run(step)
    assert forward_steps == [0, 1, 2, 3, 6]
    assert replay_steps == [3, 4, 5, 7, 8, 9]
    train_reference(reference_model, model_directories["roberta"], schedule)
    assert_weights_close(classifier.model, reference_model)


@pytest.mark.parametrize("forward", ["auto", "graph"])
def test_gradient_accumulation_never_synchronizes(model_directories, forward):
    classifier, tokens = load_classifier(
        model_directories["roberta"], dropout_rate=0.1, forward=forward
    )
    train_step = TrainStep(
        classifier, tokens, build_batch_schedule(len(tokens), 8, 3, seed=0), RECIPE
    )
    # Meta tensors have no values, so any operation that would wait for a GPU fails on them.
    classifier.model.to("meta")
    classifier._logit_indices = classifier._logit_indices.to("meta")
    meta_tokens = DeviceTokens(tokens, torch.device("meta"))
    train_step._device_tokens, train_step._loss_sum = meta_tokens, train_step._loss_sum.to("meta")
    shape = train_step.static_shape or compute_exact_shape(tokens.lengths[:8])
    classifier.model.train()
    train_step._accumulate_gradients(torch.arange(8, device="meta"), shape)
    assert all(
        parameter.grad.shape == parameter.shape for parameter in classifier.model.parameters()
    )


@pytest.mark.parametrize("forward", ["auto", "graph"])
def test_bf16_loss_is_close_to_fp32(model_directories, forward):
    losses = {}
    for precision in ("fp32", "bf16"):
        classifier, tokens = load_classifier(
            model_directories["roberta"], precision, dropout_rate=0.1, forward=forward
        )
        train_step = TrainStep(
            classifier, tokens, build_batch_schedule(len(tokens), 8, 5, 0), RECIPE
        )
        for step in range(5):
            train_step.run(step)
        losses[precision] = train_step.pop_loss_sum()
        assert {parameter.dtype for parameter in classifier.model.parameters()} == {torch.float32}
    assert losses["bf16"] != losses["fp32"]
    assert losses["bf16"] == pytest.approx(losses["fp32"], rel=0.02)


def test_eager_step_sets_no_environment_variables(model_directories, monkeypatch):
    classifier, tokens = load_classifier(model_directories["bert"], "bf16")
    train_step = TrainStep(classifier, tokens, build_batch_schedule(len(tokens), 8, 5, 0), RECIPE)
    with monkeypatch.context() as patch:
        patch.setattr("os.putenv", lambda name, _: pytest.fail(f"The step set {name}."))
        train_step.run(0)


def test_eager_optimizer_is_not_capturable(model_directories):
    classifier, tokens = load_classifier(model_directories["bert"], "bf16")
    train_step = TrainStep(classifier, tokens, build_batch_schedule(len(tokens), 8, 5, 0), RECIPE)
    train_step.run(0)
    assert not train_step._optimizer.defaults["capturable"]


def test_loss_scaling_does_not_change_updates(model_directories):
    final_weights = []
    for scaler in (None, torch.amp.GradScaler("cpu")):
        classifier, tokens = load_classifier(model_directories["bert"])
        classifier.runtime.scaler = scaler
        train_step = TrainStep(
            classifier, tokens, build_batch_schedule(len(tokens), 8, 5, 0), RECIPE
        )
        for step in range(5):
            train_step.run(step)
        final_weights.append(classifier.model.classifier.weight)
    torch.testing.assert_close(*final_weights)


def test_schedule_permutes_all_rows_per_epoch():
    epochs = build_batch_schedule(10, 4, 5, seed=1).reshape(2, 10)
    assert [sorted(epoch) for epoch in epochs.tolist()] == [list(range(10))] * 2
    assert epochs[0].tolist() != epochs[1].tolist()


def test_static_shape_excludes_only_outlier_batches():
    lengths = np.full((5000, 32), 30)
    lengths[0] = 200
    assert compute_static_shape(lengths) == BatchShape(token_count=960, width=32)


def test_predictor_preserves_order_and_duplicates(model_directories):
    classifier, _ = load_classifier(model_directories["bert"], prediction_tokens=70)
    rows = [5, 1, 5, 9, 30, 2, 1, 17]
    table, _ = encode_examples(
        EXAMPLES.iloc[rows],
        Tokenizer.from_file(str(model_directories["bert"] / "tokenizer.json")),
        256,
        NLI,
    )
    logits = Predictor(Tokens.from_table(table, NLI), classifier).compute_logits()
    expected = classifier.model(**build_stock_inputs(model_directories["bert"], rows)).logits
    torch.testing.assert_close(torch.tensor(logits), expected)


def test_two_way_suite_merges_neutral_and_contradiction():
    assert predict_labels(np.eye(3), np.array([0, 3, 3]), NLI).tolist() == [0, 3, 3]
    assert predict_labels(np.eye(3), np.array([0, 1, 1]), NLI).tolist() == [0, 1, 2]


def test_truncation_matches_transformers_and_is_counted(model_directories):
    tokenizer = Tokenizer.from_file(str(model_directories["bert"] / "tokenizer.json"))
    full_lengths = Tokens.from_table(encode_examples(EXAMPLES, tokenizer, 256, NLI)[0], NLI).lengths
    max_length = int(np.median(full_lengths))
    table, truncated_count = encode_examples(EXAMPLES, tokenizer, max_length, NLI)
    expected = build_stock_inputs(
        model_directories["bert"], range(40), truncation=True, max_length=max_length
    )
    assert (
        Tokens.from_table(table, NLI).input_ids.tolist()
        == expected.input_ids[expected.attention_mask == 1].tolist()
    )
    assert truncated_count == (full_lengths > max_length).sum() > 0
    literal_pad_example = pd.DataFrame(
        [{"id": "", "premise": "a [PAD]", "hypothesis": "", "label": "neutral"}]
    )
    assert (
        1
        not in encode_examples(literal_pad_example, tokenizer, 256, NLI)[0]["input_ids"][0].as_py()
    )


def test_nli_head_keeps_weights_and_label_order(tmp_path):
    source_directory = write_model(
        tmp_path / "nli", head=["CONTRADICTION", "ENTAILMENT", "NEUTRAL"]
    )
    model_directory = fetch_local_model(source_directory)
    assert read_model_source(model_directory)["nli_head"]
    classifier, tokens = load_classifier(model_directory)
    source_model = AutoModelForSequenceClassification.from_pretrained(source_directory)
    expected = source_model(**build_stock_inputs(source_directory, range(40))).logits[:, [1, 2, 0]]
    classifier.save_checkpoint(tmp_path / "saved", classifier.model.state_dict(), model_directory)
    for loaded_classifier in (
        classifier,
        Classifier.from_checkpoint(tmp_path / "saved", classifier.runtime, NLI, tmp_path),
    ):
        torch.testing.assert_close(
            torch.tensor(Predictor(tokens, loaded_classifier).compute_logits()), expected
        )


@pytest.mark.parametrize("head_labels", [["bad", "fine", "good"], ["no", "yes"]])
def test_head_of_another_task_is_reinitialized(tmp_path, head_labels):
    source_directory = write_model(tmp_path / "other", head=head_labels)
    old_weight = AutoModelForSequenceClassification.from_pretrained(
        source_directory
    ).classifier.weight
    new_weight = load_classifier(fetch_local_model(source_directory))[0].model.classifier.weight
    assert len(new_weight) == 3
    assert not torch.allclose(new_weight[0], old_weight[0])


def test_pickles_and_remote_code_require_opt_in(tmp_path):
    pickled_directory = write_model(tmp_path / "old", head=list(NLI.labels))
    model = AutoModelForSequenceClassification.from_pretrained(pickled_directory)
    torch.save(model.state_dict(), pickled_directory / "pytorch_model.bin")
    (pickled_directory / "model.safetensors").unlink()
    with pytest.raises(StudyError, match="allow_pickle: true"):
        fetch_local_model(pickled_directory)
    loaded_model = load_classifier(fetch_local_model(pickled_directory, allow_pickle=True))[0].model
    assert torch.equal(loaded_model.classifier.weight, model.classifier.weight)

    custom_directory = write_model(tmp_path / "custom")
    (custom_directory / "config.json").write_text(
        '{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Mine"}}'
    )
    (custom_directory / "mine.py").write_text("raise SystemExit('ran')")
    with pytest.raises(StudyError, match="trust_remote_code: true"):
        fetch_local_model(custom_directory)


def test_runtime_rejects_unavailable_gpu():
    with pytest.raises(StudyError, match="was given a GPU"):
        Runtime(Execution(device="cuda"), "auto")


@pytest.mark.parametrize(
    ("is_available", "capability", "architectures", "message"),
    [
        (False, (8, 0), [], "driver is too old.*pip install.*cu126"),
        (True, (7, 0), ["sm_75", "sm_80", "compute_120"], "no kernels for the Test GPU.*cu126"),
        (True, (12, 0), ["sm_70", "sm_90a"], "no kernels for the Test GPU.*cu132"),
        (True, (8, 9), ["sm_75", "sm_86", "sm_90"], None),
        (True, (12, 0), ["sm_90", "compute_90"], None),
    ],
)
def test_incompatible_torch_build_reports_install_command(
    monkeypatch, is_available, capability, architectures, message
):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return_values = {
        "is_available": is_available,
        "get_device_capability": capability,
        "get_arch_list": architectures,
        "get_device_name": "Test GPU",
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    with pytest.raises(StudyError, match=message) if message else nullcontext():
        check_gpu()


def train_with_clipping(model_directory, clip_norm=0.01):
    """Return the flattened weights after three steps with dropout."""
    classifier, tokens = load_classifier(model_directory, dropout_rate=0.1)
    schedule = build_batch_schedule(len(tokens), RECIPE.batch_size, 3, 0)
    train_step = TrainStep(classifier, tokens, schedule, replace(RECIPE, clip_norm=clip_norm))
    for step in range(3):
        train_step.run(step)
    return torch.nn.utils.parameters_to_vector(classifier.model.parameters())


@pytest.mark.parametrize("behaviour", ["ignores", "rejects"])
def test_clipping_is_identical_without_grad_scale(model_directories, monkeypatch, behaviour):
    expected_weights = train_with_clipping(model_directories["bert"])
    assert not torch.equal(train_with_clipping(model_directories["bert"], 1e9), expected_weights)

    class AdamWWithoutGradScale(torch.optim.AdamW):
        def step(self):
            if vars(self).pop("grad_scale", None) is not None and behaviour == "rejects":
                raise RuntimeError("grad_scale is not supported")
            super().step()

    monkeypatch.setattr(torch.optim, "AdamW", AdamWWithoutGradScale)
    assert torch.equal(train_with_clipping(model_directories["bert"]), expected_weights)


def test_grad_scale_check_preserves_random_state():
    random_state = torch.get_rng_state()
    assert _supports_grad_scale(CPU)
    assert torch.equal(torch.get_rng_state(), random_state)
