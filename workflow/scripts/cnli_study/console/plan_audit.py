"""Audit a study for `cnli-study plan`, from the data that is available before its jobs run."""

from collections.abc import Callable
from pathlib import Path

from cnli_study.auditing.study import audit_study
from cnli_study.auditing.tables import StudyTables
from cnli_study.base.errors import StudyError
from cnli_study.data.fetch import run_download_job
from cnli_study.data.operations import run_table_job
from cnli_study.domain.audit import StudyAudit, read_study_audit
from cnli_study.plan.job_specs import JobSpecs
from cnli_study.plan.plan import Plan
from cnli_study.plan.stamps import get_audit_passed_path
from cnli_study.plan.tables import Table
from cnli_study.store.digests import DigestCache


class TemporaryTables:
    """Builds in `directory` each table whose files are local, cached or in the mirror."""

    def __init__(self, plan: Plan, job_specs: JobSpecs, directory: Path) -> None:
        self._plan, self._job_specs, self._directory = plan, job_specs, directory
        self._digest_cache = DigestCache(plan.study_directory)
        self._paths: dict[str, Path | None] = {}

    def locate_table(self, table: Table) -> Path | None:
        """Return an existing or temporary file of `table`, or None if it needs a download.

        Raises:
            StudyError: One of the user's data files is invalid.
        """
        if table.digest not in self._paths:
            existing_path = self._digest_cache.locate(self._plan.get_table_path(table))
            self._paths[table.digest] = existing_path or self._build_table(table)
        return self._paths[table.digest]

    def _locate_source(self, path: Path) -> Path | None:
        if path.exists() or path.name not in self._job_specs.downloads:
            return path
        output = self._directory / path.name
        spec = self._job_specs.build_download_job(path.name).spec
        try:
            run_download_job({**spec, "offline": True, "output": str(output)})
        except StudyError:
            return None
        return output

    def _build_table(self, table: Table) -> Path | None:
        spec = self._job_specs.build_table_spec(table)
        inputs = list(map(self.locate_table, table.inputs))
        files = [self._locate_source(Path(file)) for file in spec["files"]]
        if not (all(inputs) and all(files)):
            return None
        output = self._directory / f"{table.digest}.parquet"
        spec["inputs"], spec["files"] = list(map(str, inputs)), list(map(str, files))
        run_table_job({**spec, "output": str(output)})
        return output


def audit_available_tables(
    tables: StudyTables, estimate_row_count: Callable[[Table], int]
) -> StudyAudit:
    """Return the audit of `tables`, with estimated sizes and pool overlaps for the missing ones."""
    plan = tables.plan
    if get_audit_passed_path(plan).exists() and (plan.study_directory / "audit.json").exists():
        return read_study_audit(plan.study_directory)
    audit = audit_study(tables)
    audit["estimated_rows"] = {}
    for train_set in plan.train_sets:
        if train_set.name not in tables.training_sets:
            audit["estimated_rows"][train_set.name] = estimate_row_count(train_set.table)
            if (sample := train_set.table.without_base).operation == "draw":
                overlap = estimate_row_count(sample) / estimate_row_count(sample.inputs[0])
                audit["pool_overlaps"][train_set.arm.name] = overlap
    return audit
