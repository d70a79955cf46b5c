"""Track several checkpoint selection rules through one run, independently of each other."""

import math
import sys
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from torch import Tensor

from cnli_study.base.files import Json
from cnli_study.base.serialization import Serializable, StoredAs
from cnli_study.domain.selections import SELECTIONS, get_selection_name
from cnli_study.domain.tasks import Task
from cnli_study.model.classifier import Classifier, get_trainable_state
from cnli_study.model.predict import Predictor
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.validation import compute_validation_score

Weights = dict[str, Tensor]


def _copy_to_cpu(weights: Weights) -> Weights:
    """Return a copy of `weights` in host memory, in which tied weights still share one tensor."""
    storage_keys = {name: (tensor.data_ptr(), tensor.shape) for name, tensor in weights.items()}
    distinct_tensors = {storage_keys[name]: tensor for name, tensor in weights.items()}
    copies = {key: tensor.to("cpu", copy=True) for key, tensor in distinct_tensors.items()}
    return {name: copies[key] for name, key in storage_keys.items()}


@dataclass
class BestCheckpoint(Serializable):
    """The best checkpoint so far under one selection rule."""

    step: Annotated[int, StoredAs("step")] = 0
    score: Annotated[float, StoredAs("score")] = -math.inf
    validations_without_improvement: Annotated[int, StoredAs("validations_since")] = 0


class CheckpointSelector:
    """Validates a model during training, and keeps the best weights under each selection rule."""

    def __init__(
        self,
        validators: dict[str, Predictor],
        has_last_rule: bool,
        patience: int,
        metric: str,
        task: Task,
        positive: str | None = None,
    ) -> None:
        """Start with no checkpoint selected.

        Args:
            validators: The predictor on each rule's validation set, by rule name.
            has_last_rule: Whether the run also has the rule `last`, which has no validation set.
            patience: The number of validations without improvement after which a rule's
                checkpoint is final.
            metric: The name of the metric for rules that define no score of their own.
            task: The task that defines the labels.
            positive: The positive label, if the metric uses one.
        """
        self._metric, self._task = METRICS[metric], task
        self._positive = task.all_labels.index(positive) if positive else None
        self._validators = validators
        self._has_last_rule = has_last_rule
        self._patience = patience
        self.best_checkpoints = {rule: BestCheckpoint() for rule in validators}
        # Weights by step. They stay in host memory, because most are superseded during the run.
        self.snapshots: dict[int, Weights] = {}
        self.history: list[Json] = []

    @property
    def should_stop_early(self) -> bool:
        """Whether every rule has exhausted `patience`, which the rule `last` never does."""
        counts = [best.validations_without_improvement for best in self.best_checkpoints.values()]
        return not self._has_last_rule and all(count >= self._patience for count in counts)

    def _compute_score(self, rule: str, validator: Predictor) -> tuple[float, int]:
        """Return the current model's validation score under `rule`, and the sign of a gain."""
        logits, gold = validator.compute_logits(), validator.labels
        selection = SELECTIONS.get(get_selection_name(rule))
        if selection and selection.score:
            return float(np.nan_to_num(selection.score(logits, gold), nan=-sys.float_info.max)), 1
        score = compute_validation_score(self._metric, logits, gold, self._task, self._positive)
        return score, 1 if self._metric.higher_is_better else -1

    def validate(self, classifier: Classifier, step: int, loss: float) -> Json:
        """Score the model under every rule, and snapshot its weights if any rule improves.

        Return the new entry of `history`, which has `step`, `loss` and one score per rule.
        """
        entry: Json = {"step": step, "loss": loss}
        for rule, validator in self._validators.items():
            entry[rule], sign = self._compute_score(rule, validator)
            best = self.best_checkpoints[rule]
            if best.validations_without_improvement >= self._patience:
                continue
            if not best.step or sign * entry[rule] > sign * best.score:
                self.best_checkpoints[rule] = BestCheckpoint(step, entry[rule])
            else:
                best.validations_without_improvement += 1
        selected_steps = {best.step for best in self.best_checkpoints.values()}
        self.snapshots = {
            snapshot_step: weights
            for snapshot_step, weights in self.snapshots.items()
            if snapshot_step in selected_steps
        }
        if step in selected_steps:
            self.snapshots[step] = _copy_to_cpu(get_trainable_state(classifier.model))
        self.history.append(entry)
        return entry

    def state_dict(self) -> Json:
        """Return the best checkpoints, their weights and the history, for the resume file."""
        best_checkpoints = {rule: best.to_json() for rule, best in self.best_checkpoints.items()}
        return {"choices": best_checkpoints, "snapshots": self.snapshots, "history": self.history}

    def load_state_dict(self, state: Json) -> None:
        """Restore a state that `state_dict` returned."""
        self.best_checkpoints = {
            rule: BestCheckpoint(*fields.values()) for rule, fields in state["choices"].items()
        }
        self.snapshots = state["snapshots"]
        self.history = state["history"]
