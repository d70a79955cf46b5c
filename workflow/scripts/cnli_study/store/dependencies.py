"""Track the files that a learner depends on, but that its fingerprint does not cover.

Source code is always an input. Any other file may be an output of the learner, so one that changes
while a run trains is presumed to be an output, until another run leaves it unchanged.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from cnli_study.base.errors import DamagedFileError, StudyError
from cnli_study.base.files import compute_sha256
from cnli_study.domain.record import RECORD_FILE, DependencyRecord, RunRecord
from cnli_study.domain.runs import CHECKSUM_LENGTH, Dependency, LearnerSpec, RunSpec
from cnli_study.store.layout import list_attempts

# This matches no file's checksum.
_UNKNOWN_CHECKSUM = "unknown"


def _read_checksum(dependency: Dependency) -> str:
    path = Path(dependency.path)
    return compute_sha256(path)[:CHECKSUM_LENGTH] if path.exists() else _UNKNOWN_CHECKSUM


def _read_modification_time(dependency: Dependency) -> float:
    """Return the latest modification time of the file or of a directory's files, or else 0."""
    path = Path(dependency.path)
    files = filter(Path.is_file, [path, *path.rglob("*")])
    return max((file.stat().st_mtime for file in files), default=0)


def list_changed_dependencies(record: RunRecord, learner: LearnerSpec) -> list[str]:
    """Return the names of the dependencies that differ between `record` and `learner`."""
    if record.dependencies is None:
        return []
    stored = record.dependencies.inputs
    current = {dependency.name: dependency.checksum for dependency in learner.dependencies}
    source_names = {dependency.name for dependency in learner.dependencies if dependency.is_source}
    return sorted(
        name for name in {*stored, *source_names} if stored.get(name) != current.get(name)
    )


def infer_dependencies(record: RunRecord, learner: LearnerSpec) -> DependencyRecord:
    """Return the record's dependencies. If it has none, infer them from modification times.

    Those times say nothing about an imported run, which is assumed to have used the current files.
    """
    if record.dependencies is not None or not learner.dependencies:
        return record.dependencies or DependencyRecord()
    # In a record without dependencies, `finish_time` is truncated to seconds.
    finish_time = datetime.fromisoformat(record.finish_time).timestamp()
    inputs, presumed_outputs, unverified_names = {}, {}, []
    for dependency in learner.dependencies:
        name, modification_time = dependency.name, _read_modification_time(dependency)
        if dependency.is_source:
            inputs[name] = dependency.checksum
            if not record.imported and modification_time > finish_time + 1:
                unverified_names.append(name)
        elif record.imported:
            presumed_outputs[name] = dependency.checksum
        elif modification_time < finish_time - record.seconds - 1:
            inputs[name] = dependency.checksum
        else:
            is_newer = modification_time > finish_time + 1
            presumed_outputs[name] = _UNKNOWN_CHECKSUM if is_newer else dependency.checksum
    return DependencyRecord(inputs, presumed_outputs, unverified_names)


def bind_dependencies(
    attempt_directory: Path, learner: LearnerSpec, *, supersede: bool = False
) -> None:
    """Add the inferred dependencies to an attempt's record, so that a later edit is detected.

    With `supersede`, its unverified dependencies are recorded as different from the current files.
    """
    record = RunRecord.read(attempt_directory)
    dependencies = infer_dependencies(record, learner)
    if supersede:
        unknown_inputs = dict.fromkeys(dependencies.unverified_names, _UNKNOWN_CHECKSUM)
        dependencies = replace(dependencies, inputs=dependencies.inputs | unknown_inputs)
    if learner.dependencies and dependencies != record.dependencies:
        replace(record, dependencies=dependencies).write(attempt_directory)


class DependencyMonitor:
    """Observes a learner's dependencies from before one run trains until its record is written."""

    def __init__(self, run: RunSpec) -> None:
        """Raise `StudyError` if a known input has changed since the study was started."""
        self._run, self._dependencies = run, run.learner.dependencies
        self._data_files = [file for file in self._dependencies if not file.is_source]
        input_names = self._find_input_names()
        self._check_checksums(
            {
                file.name: _read_checksum(file)
                for file in self._dependencies
                if file.is_source or file.name in input_names
            }
        )
        self._modification_times = list(map(_read_modification_time, self._data_files))

    def _check_checksums(self, checksums: Mapping[str, str]) -> None:
        for file in self._dependencies:
            if checksums.get(file.name, file.checksum) != file.checksum:
                raise StudyError(
                    f"{file.path} changed after the study was started. Start it again."
                )

    def _read_peer_records(self) -> Iterator[tuple[Path, RunRecord, DependencyRecord]]:
        """Yield the study's runs of the same source code, if any dependency may be an output."""
        sources = {file.name: file.checksum for file in self._dependencies if file.is_source}
        for attempt in list_attempts(Path(self._run.study_directory)) if self._data_files else []:
            with suppress(DamagedFileError):
                if (
                    (attempt / RECORD_FILE).exists()
                    and (dependencies := (record := RunRecord.read(attempt)).dependencies)
                    and record.input_digests.model_fingerprint == self._run.learner.fingerprint
                    and sources.items() <= dependencies.inputs.items()
                ):
                    yield attempt, record, dependencies

    def _find_input_names(self) -> set[str]:
        return {name for *_, peer in self._read_peer_records() for name in peer.inputs}

    def build_record(self) -> DependencyRecord:
        """Return the dependencies of the run, which has just finished training."""
        inputs = {file.name: file.checksum for file in self._dependencies if file.is_source}
        presumed_outputs = {}
        for file, previous_time in zip(self._data_files, self._modification_times, strict=True):
            # The checksum is read first, so that a concurrent write shows in the time.
            checksum = _read_checksum(file)
            if _read_modification_time(file) == previous_time:
                inputs[file.name] = checksum
            else:
                presumed_outputs[file.name] = file.checksum
        return DependencyRecord(inputs, presumed_outputs)

    def reconcile_records(self, dependencies: DependencyRecord) -> None:
        """Reclassify as inputs, in all records, the presumed outputs that any run left unchanged.

        Raises:
            StudyError: If the run's `dependencies` differ from those at the start of the study.
        """
        input_names = self._find_input_names()
        for attempt, record, peer in self._read_peer_records():
            inputs, outputs = dict(peer.inputs), dict(peer.presumed_outputs)
            for name in sorted(input_names & outputs.keys()):
                inputs[name] = outputs.pop(name)
            if inputs != peer.inputs:
                corrected = replace(peer, inputs=inputs, presumed_outputs=outputs)
                replace(record, dependencies=corrected).write(attempt)
        self._check_checksums(dependencies.inputs)
