"""The training loop, with validation, early stopping and resuming."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

from tqdm import tqdm

from cnli_study.base.errors import StoppedError
from cnli_study.base.files import Json
from cnli_study.base.serialization import Serializable, StoredAs
from cnli_study.domain.learner import ProgressCallback
from cnli_study.model.resume import ResumeFile
from cnli_study.model.selection import CheckpointSelector
from cnli_study.model.step import TrainStep

log = logging.getLogger(__name__)


@dataclass
class TrainState(Serializable):
    """A run's completed steps, its training time over all attempts, and the steps it resumed at."""

    step: Annotated[int, StoredAs("step")] = 0
    elapsed_seconds: Annotated[float, StoredAs("seconds")] = 0.0
    resume_steps: Annotated[list[int], StoredAs("resumed_at")] = field(default_factory=list)


def _restore_state(
    train_step: TrainStep, selector: CheckpointSelector, resume_file: ResumeFile, run_name: str
) -> TrainState:
    """Load any saved state into `train_step` and `selector`, and return the state to start from."""
    saved_state = resume_file.load_state()
    if saved_state is None:
        return TrainState()
    train_step.load_state_dict(saved_state["stepper"])
    selector.load_state_dict(saved_state["selector"])
    state = TrainState.from_json(saved_state["progress"])
    state.resume_steps.append(state.step)
    log.info("%s: resumed at step %d", run_name, state.step)
    return state


def run_training_loop(
    train_step: TrainStep,
    selector: CheckpointSelector,
    resume_file: ResumeFile,
    validate_every: int,
    run_name: str,
    on_validation: Callable[[Json], None],
    on_progress: ProgressCallback,
) -> TrainState:
    """Train from any saved state to the last step or an early stop, and return the final state.

    The model is validated every `validate_every` steps and after the last step. `on_validation`
    receives each history entry, and `on_progress` is called after every step.

    Raises:
        StoppedError: If SIGTERM or SIGINT was received, after the state was saved.
    """
    state = _restore_state(train_step, selector, resume_file, run_name)
    start_time = time.monotonic() - state.elapsed_seconds
    progress_bar = tqdm(
        desc=run_name, total=train_step.step_count, initial=state.step, unit="step", disable=None
    )
    with progress_bar, resume_file.catch_stop_signals():
        while state.step < train_step.step_count and not selector.should_stop_early:
            train_step.run(state.step)
            state.step += 1
            progress_bar.update()

            if state.step % validate_every == 0 or state.step == train_step.step_count:
                loss = train_step.pop_loss_sum() / (state.step % validate_every or validate_every)
                entry = selector.validate(train_step.classifier, state.step, loss)
                scores = ", ".join(f"{key} {entry[key]:.3f}" for key in entry if key != "step")
                log.info(
                    "%s: step %d of %d, %s", run_name, state.step, train_step.step_count, scores
                )
                on_validation(entry)

            state.elapsed_seconds = time.monotonic() - start_time
            on_progress(state.step, train_step.step_count, state.elapsed_seconds)
            if resume_file.needs_save:
                components = {"stepper": train_step.state_dict(), "selector": selector.state_dict()}
                resume_file.save_state({"progress": state.to_json(), **components})
                if resume_file.stop_requested:
                    raise StoppedError(
                        f"{run_name} received a stop signal, and saved its state at step "
                        f"{state.step}. The next attempt resumes from that step."
                    )
    return state
