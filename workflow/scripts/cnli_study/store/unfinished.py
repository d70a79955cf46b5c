"""Choose the attempt directory in which a run is trained: a resumable one, or else a new one."""

from pathlib import Path

from cnli_study.base.files import write_atomically
from cnli_study.domain.record import RECORD_FILE, START_FILE, RunStartRecord, ValidationSet
from cnli_study.domain.runs import RunSpec
from cnli_study.store.layout import clear_attempt, generate_attempt_path
from cnli_study.store.links import link_or_copy_file
from cnli_study.store.lookup import Store, compute_input_digests, matches_validation_set


def find_unfinished_attempts(store: Store, run: RunSpec) -> dict[Path, RunStartRecord]:
    """Return the start record, by directory, of each unfinished attempt that `run` could resume.

    Such an attempt tracks the same rules on the same rows, in a precision that `run` accepts.
    """
    started_directories = (
        path for path in store.list_attempts(run) if (path / START_FILE).exists()
    )
    return {
        directory: start
        for directory in started_directories
        if not (directory / RECORD_FILE).exists()
        and (start := RunStartRecord.read(directory)).rules.keys() == run.rules.keys()
        and all(
            matches_validation_set(start.rules[rule], token_file, store.digest_cache)
            for rule, token_file in run.rules.items()
        )
        and run.recipe.precision in ("auto", start.precision)
    }


def prepare_attempt(
    store: Store, run: RunSpec, precisions: list[str], device: str
) -> tuple[Path, RunStartRecord]:
    """Prepare an attempt directory in the run's study, and return it with its start record.

    An unfinished attempt on `device`, in one of `precisions`, is reused if possible, and its resume
    state is copied if it is in another study. Otherwise the run starts in `precisions[0]`. Of the
    files that cnli-study writes, the directory contains only start.json and any resume state.
    """
    study_directory, input_digests = (
        Path(run.study_directory),
        compute_input_digests(run, store.digest_cache),
    )
    assert input_digests
    validation_sets = {
        rule: ValidationSet(token_file and store.digest_cache.get_digest("rows", token_file))
        for rule, token_file in run.rules.items()
    }
    new_start = RunStartRecord(input_digests, run.recipe, validation_sets, precisions[0], device)
    candidates = find_unfinished_attempts(store, run).items()
    compatible_attempts = [
        (directory, start)
        for directory, start in candidates
        if start.device == device and start.precision in precisions
    ]
    resumable_attempts = [
        (directory, start)
        for directory, start in compatible_attempts
        if (directory / start.state_file).exists()
    ]
    restartable_attempts = [
        (directory, start)
        for directory, start in compatible_attempts
        if directory.is_relative_to(study_directory) and start == new_start
    ]
    source_directory, start = next(
        iter(resumable_attempts + restartable_attempts), (None, new_start)
    )
    if source_directory and source_directory.is_relative_to(study_directory):
        clear_attempt(source_directory, preserved_names=(START_FILE, start.state_file))
        return source_directory, start
    attempt_directory = generate_attempt_path(
        study_directory, input_digests.compute_run_key(run.recipe)
    )
    with write_atomically(attempt_directory) as temporary_path:
        start.write(temporary_path)
        if source_directory:
            link_or_copy_file(
                source_directory / start.state_file, temporary_path / start.state_file
            )
    return attempt_directory, start
