"""The package's version, the version of its storage format, and the location of its workflow."""

from pathlib import Path

__version__ = "0.1.0"

# The format version of everything stored under results/. Study files are versioned separately.
RESULTS_FORMAT = 2

# ROOT is the directory of the Snakefile. A wheel has a copy of the checkout's layout in bundle/.
_PACKAGE = Path(__file__).resolve().parents[1]
ROOT = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parents[2]
