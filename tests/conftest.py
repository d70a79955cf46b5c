import gc
import os
import shutil
import sys
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

# No test may reach the Hub, and only those that ask for the mirror may see it.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Garbage collection of torch's long-lived objects would take a tenth of the tests' time.
gc.set_threshold(200_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def hidden_mirror():
    return os.environ.pop("CNLI_STUDY_MIRROR", None)


@pytest.fixture(scope="session", autouse=True)
def real_figures():
    """Skip figure rendering, which is most of a report's time. Return a context that restores it."""
    from matplotlib.figure import Figure
    from PIL import Image

    def save_blank_image(_figure, path, **_):
        Image.new("RGB", (30, 30)).save(path, "png", dpi=(300, 300))

    original_savefig, Figure.savefig = Figure.savefig, save_blank_image
    return lambda: mock.patch.object(Figure, "savefig", original_savefig)


@pytest.fixture(scope="session")
def mirror(hidden_mirror):
    if not hidden_mirror:
        pytest.skip("CNLI_STUDY_MIRROR is not set")
    return Path(hidden_mirror).absolute()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tiny import write_model

    return write_model(tmp_path_factory.mktemp("models") / "bert")


@pytest.fixture
def project(tmp_path, tiny_model, monkeypatch):
    """Change to a directory that holds the tiny study, its data and its model."""
    from tiny import write_project

    monkeypatch.chdir(write_project(tmp_path / "my project", tiny_model))
    return Path.cwd()


@pytest.fixture
def take_step_count(monkeypatch):
    """Return a function that counts the steps trained in this process since its last call."""
    from cnli_study.model.step import TrainStep

    step_results, original_step = [], TrainStep.run
    monkeypatch.setattr(
        TrainStep, "run", lambda *arguments: step_results.append(original_step(*arguments))
    )

    def take_count():
        step_count = len(step_results)
        step_results.clear()
        return step_count

    return take_count


@pytest.fixture
def kill_before_every_change(tmp_path):
    """Return a generator that kills a command before its 1st, 2nd, ... change in results/.

    It yields after each kill, and restores results/ before the next. A change is a rename, a
    deletion or a new link.
    """

    def run_and_kill(command, change_index):
        if child_pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        changes = count()

        def exit_before_change(event, arguments):
            is_change = event in ("os.rename", "os.remove", "os.rmdir", "os.symlink")
            if is_change and "results/" in str(arguments[0]) and next(changes) == change_index:
                os._exit(9)

        sys.addaudithook(exit_before_change)
        try:
            command()
            os._exit(0)
        finally:
            os._exit(1)

    def iterate_kills(command, every=1):
        Path("results").mkdir(exist_ok=True)
        initial_state = shutil.copytree("results", tmp_path / "before the kill", symlinks=True)
        for change_index in count(0, every):
            shutil.rmtree("results")
            shutil.copytree(initial_state, "results", symlinks=True)
            exit_status = run_and_kill(command, change_index)
            yield
            if exit_status != 9:
                assert (exit_status, change_index > 2) == (0, True)
                return

    return iterate_kills
