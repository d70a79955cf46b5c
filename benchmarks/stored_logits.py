"""Check a finished run's stored logits against stock transformers and peft, without batching."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from cnli_study.base.files import read_json
from cnli_study.base.table_files import read_frame
from cnli_study.config.load import find_study, load_study
from cnli_study.plan.plan import Plan, Run

_SAMPLE_ROW_COUNT = 200
# The largest allowed absolute error at each precision, for logits with a magnitude of a few units.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.25}


def _compute_reference_logits(
    checkpoint_directory: Path, rows: list[list[str]], label_count: int, max_length: int
) -> np.ndarray:
    """Return stock transformers' [rows, labels] logits. Each row is a list of input texts."""
    if (checkpoint_directory / "adapter_config.json").exists():
        from peft import AutoPeftModelForSequenceClassification

        model = AutoPeftModelForSequenceClassification.from_pretrained(
            str(checkpoint_directory), num_labels=label_count, dtype=torch.float32
        )
    else:
        model = AutoModelForSequenceClassification.from_pretrained(checkpoint_directory)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint_directory)
    encodings = (
        tokenizer(*texts, truncation=True, max_length=max_length, return_tensors="pt")
        for texts in rows
    )
    with torch.inference_mode():
        return np.concatenate([model.eval()(**encoding).logits.numpy() for encoding in encodings])


def _get_checkpoint_directory(run: Run) -> Path:
    return run.spec.link / "checkpoints" / run.spec.primary_selection


def check_stored_logits(plan: Plan, run: Run) -> bool:
    """Print the largest logit error on a fixed sample of the first suite's rows.

    Return whether it is within the tolerance for the run's precision.
    """
    study, suite = plan.study, plan.study.suites[0].name
    predictions = read_frame(
        run.spec.link / f"predictions/{study.primary_selection}/{suite}.parquet"
    )
    row_indices = np.random.default_rng(0).permutation(len(predictions))[:_SAMPLE_ROW_COUNT]
    inputs = read_frame(plan.suite_paths[suite], list(study.task.inputs))
    rows = inputs.to_numpy()[row_indices].tolist()
    actual = predictions.filter(like="logit_").to_numpy()[row_indices]
    expected = _compute_reference_logits(
        _get_checkpoint_directory(run), rows, len(actual.T), study.max_length
    )
    max_error = np.abs(actual - expected).max()
    match_count = (actual.argmax(1) == expected.argmax(1)).sum()
    print(
        f"{run.spec.link}: {match_count} of {len(rows)} predictions agree, and logits to within "
        f"{max_error:.1e}."
    )
    return bool(max_error <= _TOLERANCES[read_json(run.spec.link / "record.json")["precision"]])


def main() -> None:
    """Check the first finished run that has weights, and exit with status 1 if it differs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a study file or built-in name, with its runs in ./results")
    plan = Plan(load_study([find_study(parser.parse_args().study)]))
    for run in plan.runs:
        if (run.spec.link / "predictions").exists() and _get_checkpoint_directory(run).exists():
            sys.exit(not check_stored_logits(plan, run))
    sys.exit("No finished run in ./results has its weights.")


if __name__ == "__main__":
    main()
