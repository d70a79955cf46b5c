"""Test that equivalent spellings in a command's output file give the same values."""

import json

import pandas as pd

from cnli_study.domain.tasks import TASKS
from cnli_study.learners.external.files import read_command_outputs


def test_full_width_labels_and_quoted_numbers_are_read(tmp_path):
    rows = [
        {"id": 0, "prediction": "\uff50\uff4f\uff53", "score": "0.25"},
        {"id": 1, "prediction": "negative", "score": 1},
    ]
    (path := tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    suite = pd.DataFrame({"id": ["0", "1"], "label": ["positive", "negative"]})
    outputs = read_command_outputs(path, suite, TASKS["sentiment"])
    assert (outputs.predictions.tolist(), outputs.scores["score"].tolist()) == ([1, 0], [0.25, 1])
