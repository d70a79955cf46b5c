"""Fine-tune flan-t5-small with `Trainer`, and score its predictions by exact match.

The last command-line argument is the path of the job's JSON file.
"""

import json
import sys
from pathlib import Path
from typing import Any

from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL_ID = "google/flan-t5-small"


def read_rows(path: str) -> list[dict[str, Any]]:
    """Return the rows of a JSON Lines file."""
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def build_prompt(row: dict[str, Any]) -> str:
    """Return the model input for a row: its passage, followed by its question."""
    return f"{row['passage']} Question: {row['question']}"


job = json.loads(Path(sys.argv[-1]).read_text())
set_seed(job["seed"])
tokenizer = AutoTokenizer.from_pretrained(MODEL_ID)
model = AutoModelForSeq2SeqLM.from_pretrained(MODEL_ID)
training_arguments = TrainingArguments(
    job["out"],
    max_steps=job["steps"],
    learning_rate=job["learning_rate"],
    per_device_train_batch_size=job["batch_size"],
    seed=job["seed"],
    save_strategy="no",
)
train_dataset = [
    tokenizer(build_prompt(row), text_target=str(row["answer"])) for row in read_rows(job["train"])
]
Trainer(model, training_arguments, DataCollatorForSeq2Seq(tokenizer, model), train_dataset).train()

model.eval()
for suite_name, path in job["suites"].items():
    rows = read_rows(path)
    with Path(job["out"], f"{suite_name}.jsonl").open("w") as output_file:
        for start in range(0, len(rows), 32):
            batch = rows[start : start + 32]
            inputs = tokenizer(
                [build_prompt(row) for row in batch], padding=True, return_tensors="pt"
            )
            generated = model.generate(**inputs.to(model.device), max_new_tokens=8)
            predictions = tokenizer.batch_decode(generated, skip_special_tokens=True)
            for row, prediction in zip(batch, predictions, strict=True):
                is_correct = prediction.strip().lower() == str(row["answer"]).lower()
                print(json.dumps({"id": row["id"], "score": float(is_correct)}), file=output_file)
