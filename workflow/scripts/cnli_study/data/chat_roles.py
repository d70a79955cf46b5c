"""Detect a list index that selects a system message in only some rows of a chat file."""

from cnli_study.config.corpus import Dialect
from cnli_study.data.cells import CellError
from cnli_study.data.formats.dotted_names import get_nested_value, is_index
from cnli_study.data.formats.raw_row import RawRow

_SYSTEM_ROLES = ("system", "developer")


class ChatRoleChecker:
    """Checks the messages that names such as `messages.0.content` select in one file."""

    def __init__(self, dialect: Dialect) -> None:
        parent_names = (name.rpartition(".")[0] for name in dialect.declared_columns.values())
        self._message_names = [name for name in parent_names if is_index(name.rpartition(".")[2])]
        self._first_roles: dict[str, object] = {}

    def check_row(self, raw_row: RawRow) -> None:
        """Raise `CellError` if a message is a system message in this row or the first, not both."""
        for name in self._message_names:
            message = get_nested_value(raw_row, name)
            # OpenAI's format has `role`, and ShareGPT's has `from`.
            if isinstance(message, dict) and (role := message.get("role") or message.get("from")):
                first_role = self._first_roles.setdefault(name, role)
                if (role in _SYSTEM_ROLES) != (first_role in _SYSTEM_ROLES):
                    raise CellError(
                        f"`{name}` is a {role} message, but a {first_role} message in an earlier "
                        "row. Count from the end of the list in `columns`, where -1 is the last "
                        "message and -2 is the one before it"
                    )
