"""Load the tables of a study for its audit, each only once."""

from collections.abc import Callable, Mapping
from pathlib import Path

from cnli_study.auditing.findings import NormalizedTable, describe_table
from cnli_study.base.table_files import read_frame
from cnli_study.data.metadata import read_examples_metadata
from cnli_study.domain.audit import TableAudit
from cnli_study.plan.plan import Plan
from cnli_study.plan.tables import Table


class StudyTables:
    """The tables of `plan` that are available.

    `locate_table` returns a table's file, or None if it needs a download. By default, every table
    must exist in the study's directory.
    """

    def __init__(
        self, plan: Plan, locate_table: Callable[[Table], Path | None] | None = None
    ) -> None:
        self.plan, self._locate_table = plan, locate_table or plan.get_table_path
        self._loaded_tables: dict[str, NormalizedTable] = {}
        self.suites = self.load_available(plan.suite_tables)
        self.training_sets = self.load_available(
            {train_set.name: train_set.table for train_set in plan.train_sets}
        )
        self.validation_sets = self.load_available(
            {train_set.name: train_set.validation for train_set in plan.train_sets}
        )

    @property
    def row_counts(self) -> dict[str, int]:
        """The row count of each available table of the plan, by digest."""
        return {
            digest: read_examples_metadata(path)["rows"]
            for digest, table in list(self.plan.tables.items())
            if (path := self._locate_table(table))
        }

    def load_available(self, tables: Mapping[str, Table]) -> dict[str, NormalizedTable]:
        """Return the contents of those `tables` that are available, under the same keys."""
        for table in tables.values():
            if table.digest not in self._loaded_tables and (path := self._locate_table(table)):
                self._loaded_tables[table.digest] = NormalizedTable(
                    read_frame(path), self.plan.study.task.inputs
                )
        return {
            name: self._loaded_tables[table.digest]
            for name, table in tables.items()
            if table.digest in self._loaded_tables
        }

    def describe_available(self, tables: Mapping[str, Table]) -> dict[str, TableAudit]:
        """Return the statistics of those `tables` that are available, under the same keys."""
        return {
            name: describe_table(
                data.table, read_examples_metadata(path)["sources"][0], self.plan.study.task
            )
            for name, data in self.load_available(tables).items()
            if (path := self._locate_table(tables[name]))
        }
