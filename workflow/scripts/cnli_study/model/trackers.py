"""Send a run's losses and validation scores to accelerate's experiment trackers."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.domain.runs import RunSpec

log = logging.getLogger(__name__)


def _build_run_name(run: RunSpec, run_key: str) -> str:
    """Return a name that includes `run_key`, so that curves of different settings stay separate."""
    return f"{run.name.replace('/', '.')}.{run_key}"


def _get_log_directory(tracker_name: str, run: RunSpec, run_key: str) -> Path:
    """Return the absolute path of the directory for one tracker's files of `run`."""
    directory = Path(run.study_directory, "trackers", _build_run_name(run, run_key)).absolute()
    return directory if tracker_name == "tensorboard" else directory / tracker_name


def _build_tracker_arguments(tracker_name: str, run: RunSpec, run_key: str) -> dict[str, Any]:
    """Return the keyword arguments of accelerate's class for `tracker_name`."""
    project, run_name = Path(run.study_directory).name, _build_run_name(run, run_key)
    path = _get_log_directory(tracker_name, run, run_key)
    directory = str(path)
    # accelerate passes `run_name` to most trackers as the name of the project.
    arguments_by_tracker: dict[str, dict[str, Any]] = {
        "tensorboard": {"run_name": run_name, "logging_dir": str(path.parent)},
        "aim": {"run_name": run_name, "logging_dir": directory},
        "clearml": {"run_name": project, "task_name": run_name},
        "comet_ml": {"run_name": project},  # Comet generates its own run names.
        # By default, DVCLive deletes earlier logs, edits ./dvc.yaml and saves a Git experiment.
        "dvclive": {"dir": directory, "resume": True, "dvcyaml": None, "save_dvc_exp": False},
        "mlflow": {
            "experiment_name": project,
            "run_name": run_name,
            # The user's tracking server chooses its own artifact location.
            "logging_dir": None if os.environ.get("MLFLOW_TRACKING_URI") else path.as_uri(),
        },
        "swanlab": {
            "run_name": project,
            "experiment_name": run_name,
            "logdir": os.environ.get("SWANLAB_LOG_DIR") or directory,
        },
        "trackio": {"run_name": project, "name": run_name},
        "wandb": {
            "run_name": project,
            "name": run_name,
            "dir": os.environ.get("WANDB_DIR") or directory,
        },
    }
    return arguments_by_tracker[tracker_name]


@contextmanager
def _set_storage_variable(tracker_name: str, directory: Path) -> Iterator[None]:
    """Point a tracker that reads its storage location from the environment at `directory`.

    A value that the user has set is kept.
    """
    variable, value = {
        "clearml": ("CLEARML_CACHE_DIR", str(directory)),
        "comet_ml": ("COMET_OFFLINE_DIRECTORY", str(directory)),
        "mlflow": ("MLFLOW_TRACKING_URI", f"sqlite:///{directory / 'mlflow.db'}"),
        "trackio": ("TRACKIO_DIR", str(directory)),
    }.get(tracker_name, ("", ""))
    if not variable or os.environ.get(variable):
        yield
        return
    os.environ[variable] = value
    try:
        yield
    finally:
        os.environ.pop(variable, None)


def _create_tracker(tracker_name: str, run: RunSpec, run_key: str) -> Any:
    """Create an accelerate tracker for `run`, or raise `StudyError` if it is not installed."""
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    if tracker_name not in map(str, get_available_trackers()):
        raise StudyError(
            f"`trackers`: {tracker_name} is not installed. Install it, or remove it from the list."
        )
    arguments = _build_tracker_arguments(tracker_name, run, run_key)
    return LOGGER_TYPE_TO_CLASS[tracker_name](**arguments)


@contextmanager
def _warn_on_failure(tracker: Any) -> Iterator[None]:
    """Log a tracker's error instead of failing the run. history.tsv has the same values."""
    try:
        yield
    except Exception as error:
        log.warning(
            "Warning: the tracker %s failed, and training continues: %s", tracker.name, error
        )


@contextmanager
def _enter_dvc_project(directory: Path) -> Iterator[None]:
    """Make `directory` a DVC project without Git, and use it as the working directory.

    Outside a DVC project, DVCLive runs `dvc init` in the enclosing Git repository.
    """
    (directory / ".dvc").mkdir(exist_ok=True)
    (directory / ".dvc" / "config").write_text("[core]\n    no_scm = True\n")
    with chdir(directory):
        yield


def _start_tracker(tracker: Any, directory: Path, run: RunSpec) -> None:
    """Create `directory`, start `tracker`, and send it the run's hyperparameters."""
    with _warn_on_failure(tracker):
        directory.mkdir(parents=True, exist_ok=True)
        with _enter_dvc_project(directory) if tracker.name == "dvclive" else nullcontext():
            tracker.start()
        tracker.store_init_configuration(
            {key: value for key, value in run.recipe.to_json().items() if key != "labels"}
        )


def _finish_tracker(tracker: Any) -> None:
    """Flush and close `tracker`."""
    with _warn_on_failure(tracker):
        tracker.finish()


@contextmanager
def open_trackers(
    tracker_names: Sequence[str], run: RunSpec, run_key: str
) -> Iterator[Callable[[Json], None]]:
    """Start the trackers, yield a function that logs one history entry, and then finish them.

    Raises:
        StudyError: If a tracker is not installed.
    """
    trackers = [_create_tracker(tracker_name, run, run_key) for tracker_name in tracker_names]

    def log_entry(entry: Json) -> None:
        values = {key: float(value) for key, value in entry.items() if key != "step"}
        for tracker in trackers:
            with _warn_on_failure(tracker):
                tracker.log(values, step=entry["step"])

    with ExitStack() as stack:
        for tracker in trackers:
            directory = _get_log_directory(tracker.name, run, run_key)
            stack.enter_context(_set_storage_variable(tracker.name, directory))
            stack.callback(_finish_tracker, tracker)
            _start_tracker(tracker, directory, run)
        yield log_entry
