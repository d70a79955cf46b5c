"""Train logistic regression on TF-IDF features, as the learner of a study.

The last command-line argument is the path of the job's JSON file.
"""

import json
import sys
from pathlib import Path
from typing import Any

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import make_pipeline


def read_rows(path: str) -> list[dict[str, Any]]:
    """Return the rows of a JSON Lines file."""
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def build_document(row: dict[str, Any]) -> str:
    """Return the hypothesis, plus marker tokens for its words that the premise lacks.

    A bag of words cannot compare two texts, so the markers encode the comparison.
    """
    premise_words = row["premise"].lower().split()
    new_words = [word for word in row["hypothesis"].lower().split() if word not in premise_words]
    return " ".join(
        [row["hypothesis"], *(f"new_{word}" for word in new_words), f"new_count_{len(new_words)}"]
    )


job = json.loads(Path(sys.argv[-1]).read_text())
train_rows = read_rows(job["train"])
# Deriving the epoch count from `steps` gives arms of different sizes the same training budget.
epoch_count = max(1, round(job["steps"] * job["batch_size"] / len(train_rows)))
classifier = SGDClassifier("log_loss", max_iter=epoch_count, tol=None, random_state=job["seed"])
model = make_pipeline(TfidfVectorizer(), classifier)
model.fit([build_document(row) for row in train_rows], [row["label"] for row in train_rows])

for suite_name, path in job["suites"].items():
    rows = read_rows(path)
    predictions = model.predict([build_document(row) for row in rows])
    with Path(job["out"], f"{suite_name}.jsonl").open("w") as output_file:
        for row, label in zip(rows, predictions, strict=True):
            print(json.dumps({"id": row["id"], "prediction": label}), file=output_file)
