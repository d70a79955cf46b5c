"""Check that training and prediction match stock transformers on this device, or exit with 1."""

import io
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
from transformers import get_linear_schedule_with_warmup

from benchmarks.common import save_results
from benchmarks.contenders import build_padded_batch, build_paper_recipe
from benchmarks.workload import Workload, load_workload, select_rows
from cnli_study.base.files import Json
from cnli_study.domain.runs import Execution
from cnli_study.domain.tasks import NLI
from cnli_study.model.batches import build_batch_schedule
from cnli_study.model.classifier import Classifier
from cnli_study.model.predict import Predictor
from cnli_study.model.runtime import Runtime, choose_precision
from cnli_study.model.step import TrainStep

_RECIPE = build_paper_recipe(32)
# These limit the largest error in a step's loss, the distance between the final weights relative
# to how far training moved them, and the largest error in a predicted logit.
_TOLERANCES = {
    "fp32": {"loss": 1e-3, "weights": 0.02, "logits": 1e-3},
    "bf16": {"loss": 0.03, "weights": 0.35, "logits": 0.1},
    "fp16": {"loss": 0.01, "weights": 0.2, "logits": 0.02},
}
# The loss of each step, and the total change in the flattened weights.
TrainingResult = tuple[list[float], torch.Tensor]


def _flatten_weights(classifier: Classifier) -> torch.Tensor:
    return parameters_to_vector(classifier.model.parameters()).detach()


def _run_steps(train_step: TrainStep, steps: range) -> list[float]:
    """Run `steps`, and return the loss of each."""
    losses = []
    for step in steps:
        train_step.run(step)
        losses.append(train_step.pop_loss_sum())
    return losses


@dataclass(frozen=True)
class _ParityCase:
    """One combination of workload, device, forward pass and precision."""

    workload: Workload
    execution: Execution
    precision: str
    step_count: int

    @property
    def schedule(self) -> np.ndarray:
        """The [steps, batch size] row indices to train on."""
        return build_batch_schedule(
            len(self.workload.train_tokens), _RECIPE.batch_size, self.step_count, seed=0
        )

    def load_classifier(self, with_dropout: bool) -> Classifier:
        """Seed torch and load the model, so that every call returns the same weights."""
        torch.manual_seed(0)
        runtime = Runtime(self.execution, self.precision)
        classifier = Classifier.from_pretrained(self.workload.model_directory, runtime, NLI)
        for module in classifier.model.modules():
            if isinstance(module, torch.nn.Dropout) and not with_dropout:
                module.p = 0.0
        return classifier

    def build_train_step(self, with_dropout: bool) -> TrainStep:
        """Return a `TrainStep` for a newly loaded model."""
        tokens = self.workload.train_tokens
        train_step = TrainStep(self.load_classifier(with_dropout), tokens, self.schedule, _RECIPE)
        if train_step.static_shape:
            # A smaller static shape makes some batches run eagerly between the graph's replays.
            token_counts = tokens.lengths[self.schedule].sum(axis=1)
            train_step.static_shape = replace(
                train_step.static_shape, token_count=int(np.quantile(token_counts, 0.8))
            )
        return train_step


def _train_reference(case: _ParityCase) -> TrainingResult:
    """Train without dropout, with the stock forward pass in a standard PyTorch loop."""
    classifier, device = case.load_classifier(with_dropout=False), case.execution.device
    model, initial_weights = classifier.model.train(), _flatten_weights(classifier)
    parameters = dict(model.named_parameters())
    no_decay = [name for name in parameters if name.endswith("bias") or "LayerNorm" in name]
    groups: list[Json] = [
        {"params": [parameters[name] for name in parameters if name not in no_decay]},
        {"params": [parameters[name] for name in no_decay], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, _RECIPE.lr, weight_decay=_RECIPE.weight_decay)
    warmup_steps = int(case.step_count * _RECIPE.warmup)
    scheduler = get_linear_schedule_with_warmup(optimizer, warmup_steps, case.step_count)
    scaler = torch.amp.GradScaler(device, enabled=case.precision == "fp16")
    losses = []
    for rows in case.schedule:
        with classifier.runtime.use_autocast():
            loss = model(**build_padded_batch(case.workload.train_tokens, rows, device)).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), _RECIPE.clip_norm)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, _flatten_weights(classifier) - initial_weights


def _compute_errors(actual: TrainingResult, expected: TrainingResult) -> Json:
    """Return the largest absolute loss error, and the relative error of the change in weights."""
    return {
        "loss": float(np.abs(np.subtract(actual[0], expected[0])).max()),
        "weights": float((actual[1] - expected[1]).norm() / expected[1].norm()),
    }


def _measure_reference_errors(reference: TrainingResult, case: _ParityCase) -> Json:
    """Compare training with `reference`, and then prediction with the stock fp32 forward pass."""
    train_step = case.build_train_step(with_dropout=False)
    classifier, test_tokens = train_step.classifier, case.workload.test_tokens
    initial_weights = _flatten_weights(classifier)
    result = (
        _run_steps(train_step, range(case.step_count)),
        _flatten_weights(classifier) - initial_weights,
    )
    rows = np.arange(min(len(test_tokens), 16 * case.step_count))
    logits = Predictor(select_rows(test_tokens, rows), classifier).compute_logits()
    with torch.inference_mode():
        stock_output = classifier.model.eval()(
            **build_padded_batch(test_tokens, rows, case.execution.device)
        )
    logit_error = np.abs(logits - stock_output.logits.cpu().numpy()).max()
    return {**_compute_errors(result, reference), "logits": float(logit_error)}


def _measure_resume_errors(case: _ParityCase) -> Json:
    """Compare a run that resumes halfway with one that validates there. Both use dropout."""
    first_half = range(case.step_count // 2)
    second_half = range(case.step_count // 2, case.step_count)
    train_step, buffer = case.build_train_step(with_dropout=True), io.BytesIO()
    _run_steps(train_step, first_half)
    torch.save(train_step.state_dict(), buffer)
    halfway_weights = _flatten_weights(train_step.classifier)
    Predictor(
        select_rows(case.workload.test_tokens, np.arange(8)), train_step.classifier
    ).compute_logits()
    uninterrupted = (
        _run_steps(train_step, second_half),
        _flatten_weights(train_step.classifier) - halfway_weights,
    )
    train_step = case.build_train_step(with_dropout=True)
    buffer.seek(0)
    train_step.load_state_dict(torch.load(buffer, map_location="cpu", weights_only=True))
    resumed = (
        _run_steps(train_step, second_half),
        _flatten_weights(train_step.classifier) - halfway_weights,
    )
    return _compute_errors(resumed, uninterrupted)


def _measure_repeated_loss_fraction(case: _ParityCase) -> float:
    """Return the fraction of duplicate losses over repeated steps on one batch with fixed weights.

    Only new dropout masks can change the loss, so duplicates indicate that masks are reused.
    """
    schedule = np.tile(case.schedule[0], (case.step_count, 1))
    classifier, zero_lr_recipe = case.load_classifier(with_dropout=True), replace(_RECIPE, lr=0.0)
    train_step = TrainStep(classifier, case.workload.train_tokens, schedule, zero_lr_recipe)
    return 1 - len(set(_run_steps(train_step, range(case.step_count)))) / case.step_count


def list_precisions(device: str) -> list[str]:
    """Return the precisions to check on `device`: fp32, the automatic one, and fp16 on a GPU.

    Every GPU supports fp16, and it is the default on those without bf16.
    """
    return sorted({"fp32", choose_precision(device), *(["fp16"] if device == "cuda" else [])})


def check_parity(workload: Workload, device: str, step_count: int) -> list[Json]:
    """Check every precision and forward pass over `step_count` steps, and return one entry each.

    An entry's `agrees` is true if all errors are within tolerance and dropout masks are not reused.
    """
    entries = []
    for precision in list_precisions(device):
        execution = Execution(device, torch.get_num_threads())
        case, tolerances = (
            _ParityCase(workload, execution, precision, step_count),
            _TOLERANCES[precision],
        )
        reference = _train_reference(case)
        # fp16 needs loss scaling, which `forward: graph` does not support.
        for forward in ("auto",) if precision == "fp16" else ("auto", "graph"):
            case = replace(case, execution=replace(execution, forward=forward))
            reference_errors = _measure_reference_errors(reference, case)
            resume_errors = _measure_resume_errors(case)
            repeated_fraction = _measure_repeated_loss_fraction(case)
            errors = [*reference_errors.items(), *resume_errors.items()]
            agrees = (
                all(error <= tolerances[name] for name, error in errors)
                and repeated_fraction < 0.25
            )
            details = {
                "stock": reference_errors,
                "resumed": resume_errors,
                "repeated_losses": repeated_fraction,
            }
            entries.append(
                {"precision": precision, "forward": forward, "agrees": agrees, **details}
            )
            print(f"{device} {precision} {forward}: {'agrees' if agrees else 'DIFFERS'}", details)
    return entries


def main() -> None:
    """Check parity on the GPU if there is one, save the results, and exit with 1 on a mismatch."""
    device, step_count = ("cuda", 30) if torch.cuda.is_available() else ("cpu", 5)
    if device == "cpu":
        print("No GPU: this checks static shapes on the CPU, but not CUDA graph capture.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload = load_workload(Path(temporary_directory))
        entries = check_parity(workload, device, step_count)
    environment = Runtime(Execution(device), "auto").describe()
    metadata = {
        "weights": workload.weights_description,
        "data": workload.data_description,
        "steps": step_count,
        **environment,
    }
    save_results(f"parity-{device}", {**metadata, "paths": entries})
    sys.exit(not all(entry["agrees"] for entry in entries))


if __name__ == "__main__":
    main()
