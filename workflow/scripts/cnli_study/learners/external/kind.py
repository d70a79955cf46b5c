"""The kind of learner that delegates training and prediction to a user's program."""

from pathlib import Path
from typing import TYPE_CHECKING, override

from cnli_study.base.files import Json
from cnli_study.domain.learner import Learner
from cnli_study.domain.runs import CHECKSUM_LENGTH, Dependency, Execution, LearnerSpec, RunSpec
from cnli_study.learners.external.command import Command
from cnli_study.learners.kind import LearnerKind

if TYPE_CHECKING:
    from cnli_study.config.schema import ModelEntry


class CommandKind(LearnerKind):
    """An external command, which an entry of `models` gives as `command`."""

    noun = "command"
    entry_keys = ("command", "files", "gpu", "memory_mb", "minutes")
    preload_modules = ("cnli_study.learners.external.learner",)

    @override
    def create_learner(self, run: RunSpec, execution: Execution) -> Learner:
        from cnli_study.learners.external.learner import CommandLearner

        return CommandLearner(run, Command.from_json(run.learner.options))

    @override
    def expand_entry(self, entry: Json, base_directory: Path) -> Json:
        from cnli_study.learners.external.entry import expand_command_entry

        return expand_command_entry(entry, base_directory)

    @override
    def check_environment(self, learner: LearnerSpec) -> None:
        Command.from_json(learner.options).check_executable()

    @override
    def build_spec(self, entry: "ModelEntry") -> LearnerSpec:
        checksums = {file.path: file.sha256 for file in entry.files}
        command = Command(entry.command, entry.folder, checksums)
        dependencies = tuple(
            Dependency(file.name, file.path, file.sha256[:CHECKSUM_LENGTH], file.is_source)
            for file in entry.dependencies
        )
        return LearnerSpec(
            self.name, entry.model.partition(":")[2], command.to_json(), dependencies
        )
