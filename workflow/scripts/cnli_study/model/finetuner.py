"""The built-in learner, which fine-tunes a transformer and predicts with its checkpoints."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import constants as hub_constants

from cnli_study.base.errors import StudyError
from cnli_study.base.files import update_symlink
from cnli_study.domain.learner import Learner, ProgressCallback, TrainingResult
from cnli_study.domain.outputs import ExampleOutputs, PredictionMetadata
from cnli_study.domain.record import (
    Checkpoint,
    RunRecord,
    RunStartRecord,
    get_checkpoint_directory,
)
from cnli_study.domain.runs import Execution, RunSpec
from cnli_study.model.batches import build_batch_schedule
from cnli_study.model.classifier import Classifier, get_trainable_state
from cnli_study.model.memory import explain_model_out_of_memory
from cnli_study.model.predict import Predictor, predict_labels
from cnli_study.model.resume import ResumeFile
from cnli_study.model.runtime import Runtime, list_usable_precisions
from cnli_study.model.selection import CheckpointSelector
from cnli_study.model.step import TrainStep
from cnli_study.model.tokens import Tokens
from cnli_study.model.trackers import open_trackers
from cnli_study.model.train import run_training_loop


@dataclass(frozen=True)
class Finetuner(Learner):
    """The `Learner` for one run of a transformers model."""

    run: RunSpec
    execution: Execution

    def __post_init__(self) -> None:
        # The model is already fetched, and a compute node may have no network. The Hub client
        # has read the variable by now, so its own copy is set too.
        if "HF_HUB_OFFLINE" not in os.environ:
            os.environ["HF_HUB_OFFLINE"], hub_constants.HF_HUB_OFFLINE = "1", True

    def list_precisions(self) -> list[str]:
        """Return the precisions that this device can resume in. New runs use the first."""
        return list_usable_precisions(
            self.execution.device, self.run.recipe.precision, Path(self.run.model)
        )

    def _build_train_step(self, runtime: Runtime, step_count: int) -> TrainStep:
        """Seed torch, then load the pretrained model and the training set."""
        run, recipe = self.run, self.run.recipe
        if step_count == 0:
            raise StudyError(
                f"{run.name}: {recipe.epochs} epochs of its training data do not fill one batch of "
                f"{recipe.batch_size} rows. Lower `batch_sizes` or raise `epochs`."
            )
        tokens = Tokens.load(run.train, run.task)
        torch.manual_seed(recipe.seed)
        classifier = Classifier.from_pretrained(Path(run.model), runtime, run.task, recipe.lora)
        schedule = build_batch_schedule(len(tokens), recipe.batch_size, step_count, recipe.seed)
        return TrainStep(classifier, tokens, schedule, recipe)

    def _save_checkpoints(
        self,
        run_directory: Path,
        start_record: RunStartRecord,
        classifier: Classifier,
        selector: CheckpointSelector,
        final_step: int,
    ) -> dict[str, Checkpoint]:
        """Save one directory per selected step, link each rule to its own, and return them."""
        weights_by_step = {final_step: get_trainable_state(classifier.model), **selector.snapshots}
        checkpoints = {}
        for rule, validation in start_record.rules.items():
            best = selector.best_checkpoints.get(rule)
            step, score = (best.step, best.score) if best else (final_step, None)
            if not (checkpoint_directory := get_checkpoint_directory(run_directory, step)).exists():
                classifier.save_checkpoint(
                    checkpoint_directory, weights_by_step[step], Path(self.run.model)
                )
            update_symlink(checkpoint_directory.with_name(rule), checkpoint_directory)
            checkpoints[rule] = Checkpoint(**vars(validation), step=step, score=score)
        return checkpoints

    def train(
        self,
        run_directory: Path,
        start_record: RunStartRecord,
        step_count: int,
        on_progress: ProgressCallback,
    ) -> TrainingResult:
        """Train the model, resuming from any state in `run_directory`.

        The selected checkpoints are written to `run_directory`.

        Raises:
            StoppedError: If a signal stopped the job, after its state was saved.
            StudyError: If the model cannot be trained with these settings, or memory runs out.
        """
        with explain_model_out_of_memory(start_record.precision, self.run.recipe.lora):
            return self._train_and_save(run_directory, start_record, step_count, on_progress)

    def _train_and_save(
        self,
        run_directory: Path,
        start_record: RunStartRecord,
        step_count: int,
        on_progress: ProgressCallback,
    ) -> TrainingResult:
        run, recipe, execution = self.run, self.run.recipe, self.execution
        runtime = Runtime(execution, start_record.precision)
        resume_file = ResumeFile(
            run_directory / start_record.state_file, execution.save_every_seconds
        )
        train_step = self._build_train_step(runtime, step_count)
        classifier = train_step.classifier
        validation_paths = {rule: path for rule, path in run.rules.items() if path}
        validators = {
            rule: Predictor(Tokens.load(path, run.task), classifier)
            for rule, path in validation_paths.items()
        }
        has_last_rule, metric = len(validation_paths) < len(run.rules), recipe.selection_metric
        selector = CheckpointSelector(
            validators, has_last_rule, recipe.patience, metric, run.task, recipe.selection_positive
        )
        with open_trackers(
            execution.trackers, run, start_record.input_digests.compute_run_key(recipe)
        ) as log_entry:
            final_state = run_training_loop(
                train_step,
                selector,
                resume_file,
                recipe.validate_every,
                run.name,
                log_entry,
                on_progress,
            )
        environment = runtime.describe()
        return TrainingResult(
            source=classifier.metadata,
            history=selector.history,
            checkpoints=self._save_checkpoints(
                run_directory, start_record, classifier, selector, final_state.step
            ),
            step_count=final_state.step,
            diverged=not math.isfinite(selector.history[-1]["loss"]),
            forward="padding_free" if classifier.is_padding_free else "stock",
            device_name=environment["device"],
            thread_count=environment["threads"],
            versions=environment["versions"],
            seconds=final_state.elapsed_seconds,
            resume_steps=final_state.resume_steps,
        )

    def predict(
        self, checkpoint_directory: Path, record: RunRecord, suites: Sequence[str]
    ) -> Iterator[ExampleOutputs]:
        """Yield the checkpoint's outputs on each of `suites`, in order.

        The model runs in its training precision, if this device supports that precision.
        """
        task, usable_precisions = self.run.task, self.list_precisions()
        runtime = Runtime(
            self.execution,
            record.precision if record.precision in usable_precisions else usable_precisions[0],
        )
        with explain_model_out_of_memory(runtime.precision, record.recipe.lora):
            classifier = Classifier.from_checkpoint(
                checkpoint_directory, runtime, task, Path(self.run.model), record.precision
            )
        for tokens_path in (Path(self.run.suites[suite]) for suite in suites):
            start_time = time.monotonic()
            predictor = Predictor(Tokens.load(tokens_path, task), classifier)
            logits = predictor.compute_logits()
            metadata: PredictionMetadata = {
                "merged_adapters": False,
                "seconds": round(time.monotonic() - start_time, 2),
                **runtime.describe(),
            }
            predictions = predict_labels(logits, predictor.labels, task)
            yield ExampleOutputs(predictions, logits, metadata=metadata)
