"""Test where accelerate's trackers write, with a stub for each tracker's module."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from accelerate import tracking

from cnli_study.domain.runs import Recipe
from cnli_study.domain.tasks import NLI
from cnli_study.model.trackers import open_trackers

RECIPE = Recipe(1e-2, 8, 0, NLI.labels, 2, 0.2, 0.1, 1.0, 100, 100, "fp32")
# The function that starts each tracker, and the keyword or variable that gives its location.
ENTRY_POINTS = {
    "aim": ("Run", "repo"),
    "clearml": ("Task.init", "CLEARML_CACHE_DIR"),
    "comet_ml": ("start", "COMET_OFFLINE_DIRECTORY"),
    "dvclive": ("Live", "dir"),
    "mlflow": ("start_run", "MLFLOW_TRACKING_URI"),
    "swanlab": ("init", "logdir"),
    "trackio": ("init", "TRACKIO_DIR"),
    "wandb": ("init", "dir"),
}
VARIABLES = {name: key for name, (_, key) in ENTRY_POINTS.items() if key.isupper()} | {
    "swanlab": "SWANLAB_LOG_DIR",
    "wandb": "WANDB_DIR",
}


@pytest.fixture
def run_tracker(tmp_path, monkeypatch, caplog):
    """A function that logs one entry, and returns the stub and the settings that it started with."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tracking, "get_available_trackers", lambda: list(ENTRY_POINTS))
    for variable in VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)

    def run_with_stub(name, run_name="a/seed0"):
        module, settings = MagicMock(__version__="3.59.1"), {}
        module.Task.current_task.return_value = None
        module.utils.validation = SimpleNamespace(
            MAX_PARAM_VAL_LENGTH=500, MAX_PARAMS_TAGS_PER_BATCH=100
        )

        def record_settings(**arguments):
            settings.update(os.environ, **arguments, working_directory=Path.cwd())
            return MagicMock()

        module.configure_mock(**{f"{ENTRY_POINTS[name][0]}.side_effect": record_settings})
        monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setitem(sys.modules, f"{name}.plots", module.plots)
        monkeypatch.setattr(tracking, "compare_versions", lambda *_: True)
        run = SimpleNamespace(study_directory="results/study", name=run_name, recipe=RECIPE)
        with open_trackers([name], run, "key") as log_entry:
            log_entry({"step": 1, "loss": 0.5})
        assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
        return module, settings

    return run_with_stub


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_tracker_writes_under_run_directory(run_tracker, tmp_path, name):
    for seed in ("seed0", "seed1"):
        _, settings = run_tracker(name, f"a/{seed}")
        directory = tmp_path / f"results/study/trackers/a.{seed}.key" / name
        expected = f"sqlite:///{directory}/mlflow.db" if name == "mlflow" else str(directory)
        assert settings[ENTRY_POINTS[name][1]] == expected
        assert directory.is_dir()
    assert os.environ.keys().isdisjoint(VARIABLES.values())


@pytest.mark.parametrize("name", VARIABLES)
def test_explicit_location_takes_precedence(run_tracker, monkeypatch, name):
    monkeypatch.setenv(VARIABLES[name], "explicit")
    _, settings = run_tracker(name)
    assert settings[ENTRY_POINTS[name][1]] == os.environ[VARIABLES[name]] == "explicit"


def test_mlflow_server_chooses_artifact_location(run_tracker, tmp_path, monkeypatch):
    arguments = run_tracker("mlflow")[0].create_experiment.call_args.kwargs
    assert arguments["artifact_location"].startswith((tmp_path / "results").as_uri())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:5000")
    assert run_tracker("mlflow")[0].create_experiment.call_args.kwargs["artifact_location"] is None


def test_dvclive_leaves_user_repository_unchanged(run_tracker, tmp_path):
    _, settings = run_tracker("dvclive")
    assert [settings[key] for key in ("dvcyaml", "save_dvc_exp", "resume")] == [None, False, True]
    assert settings["working_directory"] == Path(settings["dir"])
    assert "no_scm = True" in Path(settings["dir"], ".dvc/config").read_text()
    assert Path.cwd() == tmp_path
