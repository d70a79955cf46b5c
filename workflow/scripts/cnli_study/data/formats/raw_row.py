"""Define the format-independent row type that every file reader yields."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class RawRow(NamedTuple):
    """One row of a file, before its cells are validated or converted to text."""

    # The row's location in the file, for error messages, such as "line 3".
    location: str
    names: tuple[str, ...]
    cells: Sequence[object]

    @property
    def is_empty(self) -> bool:
        """Whether every cell is None or blank."""
        # This property and the next use plain loops, because creating a generator for each of
        # millions of rows is slow.
        for cell in self.cells:  # noqa: SIM110
            if cell is not None and str(cell).strip():
                return False
        return True

    @property
    def repeats_header(self) -> bool:
        """Whether the cells equal the column names, as happens when files are concatenated."""
        for index, cell in enumerate(self.cells):
            if str(cell or "").strip("\ufeff ") != self.names[index]:
                return False
        return True

    def to_dict(self) -> dict[str, object]:
        """Return the cells by column name."""
        return dict(zip(self.names, self.cells, strict=False))

    def replace_cells(self, cells_by_name: Mapping[str, object]) -> "RawRow":
        """Return a copy with the cells in `cells_by_name`, which must have every column name."""
        return RawRow(self.location, self.names, [cells_by_name[name] for name in self.names])


class InvalidCell(NamedTuple):
    """A placeholder for a cell that cannot be read. It causes an error only if the cell is used."""

    # This completes the message "the label is ...", as in "a formula".
    description: str
