"""A third kind of learner, complete in one file: naive Bayes on the words of each row."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from cnli_study.domain.learner import Learner, TrainingResult
from cnli_study.domain.outputs import ExampleOutputs
from cnli_study.domain.runs import RunSpec
from cnli_study.learners.kind import LearnerKind


@dataclass
class WordCountLearner(Learner):
    run: RunSpec

    def train(self, run_directory, start_record, step_count, on_progress):
        rows = pd.read_parquet(self.run.train)
        rows = rows.sample(frac=1, replace=True, random_state=self.run.recipe.seed)
        counts = Counter(
            (word, row.label) for row in rows.itertuples() for word in row.hypothesis.split()
        )
        outputs = {name: self.predict_suite(counts, path) for name, path in self.run.suites.items()}
        return TrainingResult(outputs=outputs)

    def predict_suite(self, counts, path):
        texts, labels = pd.read_parquet(path)["hypothesis"], self.run.task.labels
        smoothing = self.run.learner.options["smoothing"]
        logits = np.array(
            [
                [sum(np.log(counts[word, label] + smoothing) for word in text.split()) for label in labels]
                for text in texts
            ]
        )  # fmt: skip
        return ExampleOutputs(
            predictions=logits.argmax(axis=1),
            logits=logits,
            scores={"confidence": logits.max(axis=1)},
            generated_texts=[labels[code].upper() for code in logits.argmax(axis=1)],
        )


class WordCountKind(LearnerKind):
    noun = "classifier"
    options_type = dict[Literal["smoothing"], float]

    def create_learner(self, run, execution):
        return WordCountLearner(run)
