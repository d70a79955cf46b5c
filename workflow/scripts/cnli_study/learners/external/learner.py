"""Train and predict with one call of an external command."""

import json
from dataclasses import dataclass
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import compute_sha256, remove_path
from cnli_study.base.redaction import format_redacted_command
from cnli_study.base.table_files import read_frame, read_table
from cnli_study.domain.learner import Learner, ProgressCallback, TrainingResult
from cnli_study.domain.model_source import ModelSource
from cnli_study.domain.outputs import ExampleOutputs
from cnli_study.domain.record import (
    WORK_DIRECTORY,
    RunStartRecord,
)
from cnli_study.domain.runs import RunSpec
from cnli_study.learners.external.command import Command
from cnli_study.learners.external.files import read_command_outputs, write_rows
from cnli_study.learners.external.process import run_in_process_group

# A command selects its checkpoint itself, and the result is stored under this selection rule.
_SELECTION_RULE = "in_domain"


def _describe_last_line(log_path: Path) -> str:
    """Return a space and a sentence that quotes the log's last line, or "" if the log is empty."""
    with log_path.open("rb") as file:
        file.seek(max(0, log_path.stat().st_size - 2_000))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return f' Its last line was "{lines[-1][:300]}".' if lines else ""


@dataclass(frozen=True)
class CommandLearner(Learner):
    """A `Learner` that delegates training and prediction to a user's external command."""

    run: RunSpec
    command: Command

    def _write_inputs(self, command_directory: Path, step_count: int) -> Path:
        """Write the command's data files and job.json, and return the path of job.json."""
        run, recipe = self.run, self.run.recipe
        for subdirectory in ("data/suites", "out"):
            (command_directory / subdirectory).mkdir(parents=True)

        def export_table(table_path: str | None, name: str) -> str:
            path = command_directory / "data" / f"{name}.jsonl"
            write_rows(read_table(str(table_path)), run.task, path)
            return str(path)

        job = {
            "train": export_table(run.train, "train"),
            "validation": export_table(run.rules[_SELECTION_RULE], "validation"),
            "suites": {
                suite: export_table(table_path, f"suites/{suite}")
                for suite, table_path in run.suites.items()
            },
            "seed": recipe.seed,
            "learning_rate": recipe.lr,
            "batch_size": recipe.batch_size,
            "steps": step_count,
            "out": str(command_directory / "out"),
        }
        (command_directory / "job.json").write_text(json.dumps(job, indent=1), encoding="utf-8")
        return command_directory / "job.json"

    def _run_command(self, job_path: Path) -> dict[str, ExampleOutputs]:
        """Run the command with `job_path` as its last argument, and return predictions by suite."""
        for path, checksum in self.command.file_checksums.items():
            if not Path(path).exists() or compute_sha256(Path(path)) != checksum:
                raise StudyError(f"{path} changed after the study was started. Start it again.")
        log_path, argv = job_path.with_name("log.txt"), self.command.argv
        prefix, log_hint = f"The command of {self.run.name} failed", f"Its output is in {log_path}."
        try:
            return_code = run_in_process_group(
                [*argv, str(job_path)], Path(self.command.working_directory), log_path
            )
        except OSError as error:
            raise StudyError(f"{prefix}: cannot start `{argv[0]}` ({error.strerror}).") from error
        if return_code:
            cause = f"exit status {return_code}" if return_code > 0 else f"signal {-return_code}"
            raise StudyError(
                f"{prefix}: it ended with {cause}.{_describe_last_line(log_path)} {log_hint}"
            )
        try:
            return {
                suite: read_command_outputs(
                    job_path.parent / "out" / f"{suite}.jsonl",
                    read_frame(table_path, ["id", "label"]),
                    self.run.task,
                )
                for suite, table_path in self.run.suites.items()
            }
        except StudyError as error:
            raise StudyError(f"{prefix}: {error}. {log_hint}") from error

    def train(
        self,
        run_directory: Path,
        start_record: RunStartRecord,
        step_count: int,
        on_progress: ProgressCallback,
    ) -> TrainingResult:
        """Run the command, and return its outputs on every suite.

        Raises:
            StudyError: If the command's files changed, it fails, or its outputs are invalid.
            StoppedError: If the job receives SIGTERM or SIGINT while the command is running.
        """
        command_directory, step_count = (
            run_directory.absolute() / WORK_DIRECTORY,
            max(1, step_count),
        )
        job_path = self._write_inputs(command_directory, step_count)
        on_progress(0, step_count, 0)
        outputs = self._run_command(job_path)
        remove_path(command_directory / "data")
        source: ModelSource = {
            "model": format_redacted_command(self.command.argv),
            "revision": self.run.learner.fingerprint,
        }
        diverged = not all(suite_outputs.is_finite for suite_outputs in outputs.values())
        return TrainingResult(
            outputs=outputs, source=source, step_count=step_count, diverged=diverged
        )
