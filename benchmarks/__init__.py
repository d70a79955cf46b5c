"""Speed, memory and coverage benchmarks. Run each as `python -m benchmarks.NAME`."""

import sys
from importlib import import_module
from pathlib import Path

# GPU images run the benchmarks from a checkout in which the package is not installed.
sys.path.insert(0, str(Path(__file__).parents[1] / "workflow" / "scripts"))
# Importing the package corrects a timeout setting. That must happen before transformers imports
# the Hub client, which reads the setting only once.
import_module("cnli_study")
