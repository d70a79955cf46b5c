"""Build a study's tables, token files and models in the current process, without Snakemake."""

import tempfile
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.config.schema import Study
from cnli_study.domain.job_specs import TokenizeSpec
from cnli_study.domain.model_files import (
    compute_model_fingerprint,
    list_external_references,
    list_weight_files,
)
from cnli_study.learners.registry import get_learner_kind
from cnli_study.plan.job_specs import JobSpecs
from cnli_study.plan.plan import Plan
from cnli_study.plan.tables import Table
from cnli_study.store.digests import DigestCache


def _download_missing_files(job_specs: JobSpecs, files: Iterable[str]) -> None:
    for path in map(Path, files):
        if path.name in job_specs.downloads and not path.exists():
            from cnli_study.data.fetch import run_download_job

            run_download_job(job_specs.build_download_job(path.name).spec)


def materialize_tables(plan: Plan, job_specs: JobSpecs, tables: Iterable[Table]) -> None:
    """Build each of `tables` that does not exist, after its input tables and downloads.

    Raises:
        StudyError: If a download or a table operation fails.
    """
    from cnli_study.data.operations import run_table_job

    for table in tables:
        if not plan.get_table_path(table).exists():
            materialize_tables(plan, job_specs, table.inputs)
            _download_missing_files(job_specs, job_specs.build_table_spec(table)["files"])
            run_table_job(job_specs.build_table_spec(table))


class DryRunDigestCache(DigestCache):
    """A digest cache that builds a missing file in a temporary directory to compute its digest.

    This lets a dry run report that a data file that was saved again with the same rows causes no
    training. Without `may_fetch`, only files that derive from the user's own files are built, and
    the digest of a file that needs a download stays unknown until the study's jobs have built it.
    """

    def __init__(
        self,
        plan: Plan,
        study: Study,
        hints: Mapping[str, str] | None = None,
        may_fetch: bool = False,
    ) -> None:
        super().__init__(plan.study_directory, hints)
        self._plan, self._job_specs, self._may_fetch = plan, JobSpecs(plan, study), may_fetch
        self._models_by_directory = {model.directory: model for model in plan.models}
        self._located_paths: dict[Path, Path | None] = {}

    @cached_property
    def _temporary_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="cnli-study-")

    def _compute_digest(self, kind: str, path: Path, key: str) -> str | None:
        """Compute a digest, reading an unfetched local model directly from its source directory."""
        if (model := self._models_by_directory.get(path)) and model.sha256 and not path.exists():
            source_directory = Path(model.location)
            return (
                compute_model_fingerprint(source_directory)
                # Code in another repository is part of the fingerprint, so it must be fetched.
                if list_weight_files(source_directory)
                and not list_external_references(source_directory)
                else None
            )
        return super()._compute_digest(kind, path, key)

    def locate(self, path: Path) -> Path | None:
        """Return an existing or temporary copy of `path`, or None if it cannot be built.

        Raises:
            StudyError: If building fails and `may_fetch` is set.
        """
        if path not in self._located_paths:
            try:
                self._located_paths[path] = super().locate(path) or self._build_temporary_copy(path)
            except StudyError:  # In a dry run, the real job will report the error.
                if self._may_fetch:
                    raise
                self._located_paths[path] = None
        return self._located_paths[path]

    def _build_temporary_copy(self, path: Path) -> Path | None:
        """Run the job for `path` with a temporary output and return that, or None if it cannot."""
        plan, output = self._plan, Path(self._temporary_directory.name, path.name)
        if (model := self._models_by_directory.get(path)) and (model.sha256 or self._may_fetch):
            from cnli_study.model.fetch import run_fetch_model_job

            run_fetch_model_job(
                {**self._job_specs.build_fetch_model_job(path.name).spec, "output": str(output)}
            )
        elif spec := plan.tokenizations.get(path.stem):
            paths = {key: self.locate(Path(spec[key])) for key in ("table", "model") if key in spec}
            if not all(paths.values()):
                return None
            temporary_spec: TokenizeSpec = {**spec, "output": str(output)}
            for key, located_path in paths.items():
                temporary_spec[key] = str(located_path)
            get_learner_kind(spec["kind"]).prepare_inputs(temporary_spec)
        elif path.stem in plan.tables and (plan.tables[path.stem].has_user_data or self._may_fetch):
            table_spec = self._job_specs.build_table_job(path.stem).spec
            inputs = [self.locate(Path(input_path)) for input_path in table_spec["inputs"]]
            _download_missing_files(self._job_specs, table_spec["files"] if self._may_fetch else [])
            if not all(inputs) or not all(Path(file).exists() for file in table_spec["files"]):
                return None
            from cnli_study.data.operations import run_table_job

            run_table_job({**table_spec, "inputs": list(map(str, inputs)), "output": str(output)})
        else:
            return None
        return output
