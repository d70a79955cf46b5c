"""Save and load the complete training state, at intervals and when a signal stops the job."""

import pickle
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch

from cnli_study.base.errors import DamagedFileError
from cnli_study.base.files import Json, write_atomically
from cnli_study.base.package import RESULTS_FORMAT
from cnli_study.model.memory import is_out_of_memory

# SLURM sends SIGTERM, and Ctrl-C sends SIGINT.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class ResumeFile:
    """The file that stores a run's training state, and the schedule for saving it."""

    def __init__(self, path: Path, save_interval_seconds: float) -> None:
        self.path = path
        self.stop_requested = False
        self._save_interval_seconds = save_interval_seconds
        self._last_save_time = time.monotonic()

    @contextmanager
    def catch_stop_signals(self) -> Iterator[None]:
        """Make SIGTERM and SIGINT set `stop_requested` for the duration of the block.

        The handler only sets a flag, because the state is consistent only between steps, and
        because SLURM sends the signal twice.
        """

        def request_stop(_signal: int, _frame: FrameType | None) -> None:
            self.stop_requested = True

        previous_handlers = {
            signal_number: signal.signal(signal_number, request_stop)
            for signal_number in _STOP_SIGNALS
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    @property
    def needs_save(self) -> bool:
        """Whether a stop was requested or the save interval has elapsed."""
        return (
            self.stop_requested
            or time.monotonic() - self._last_save_time >= self._save_interval_seconds
        )

    def save_state(self, state: Json) -> None:
        """Write `state` atomically, and restart the save interval.

        Raises:
            StudyError: If the file cannot be written.
        """
        with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            try:
                torch.save({"format_version": RESULTS_FORMAT, **state}, file)
            except RuntimeError as error:  # torch wraps the OSError of a full disk in this type.
                raise OSError(error.__context__ or error) from error
        self._last_save_time = time.monotonic()

    def load_state(self) -> Json | None:
        """Return the saved state with its tensors on the CPU, or None if there is no file.

        Raises:
            DamagedFileError: If the file cannot be read.
        """
        if not self.path.exists():
            return None
        try:
            state: Json = torch.load(self.path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            if is_out_of_memory(error):
                raise
            raise DamagedFileError(self.path, "Without it, this run restarts at step 0.") from error
        return state
