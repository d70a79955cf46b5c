"""Test whether augmented data generalises better than the same amount of ordinary data."""

import os

# The fork client of every local job imports this package, and `typing` is slow to import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from cnli_study.api import audit, compare, load, run
    from cnli_study.base.errors import StudyError
    from cnli_study.base.package import __version__ as __version__
    from cnli_study.bundles.results import Results

__all__ = ["Results", "StudyError", "audit", "compare", "load", "run"]
_MODULES_BY_NAME = dict.fromkeys(__all__, "api") | {
    "StudyError": "base.errors",
    "__version__": "base.package",
}

# Some sites set this timeout to decades to disable it, which overflows in the Hub client's sockets.
_HUB_TIMEOUT_VARIABLE, _MAX_HUB_TIMEOUT_SECONDS = "HF_HUB_ETAG_TIMEOUT", 86_400
if os.environ.get(_HUB_TIMEOUT_VARIABLE, "").isdecimal():
    os.environ[_HUB_TIMEOUT_VARIABLE] = str(
        min(int(os.environ[_HUB_TIMEOUT_VARIABLE]), _MAX_HUB_TIMEOUT_SECONDS)
    )


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import the public API on first use, so that the jobs do not pay for loading it."""
        from importlib import import_module

        if name in _MODULES_BY_NAME:
            return getattr(import_module(f"cnli_study.{_MODULES_BY_NAME[name]}"), name)
        raise AttributeError(f"module 'cnli_study' has no attribute '{name}'")
