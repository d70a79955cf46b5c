"""Run Snakemake with a logger plugin that sends job events to `cnli-study run`.

Usage: `python snakemake_runner.py DESCRIPTOR SNAKEMAKE_ARGUMENT...`, where DESCRIPTOR is the write
end of a pipe. The plugin is registered in this process only, so neither a cluster job nor plain
`snakemake` loads it.
"""

import os
import sys
from contextlib import suppress
from logging import LogRecord
from pathlib import Path
from typing import BinaryIO

from snakemake.cli import args_to_api, parse_args
from snakemake.exceptions import print_exception
from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent
from snakemake_interface_logger_plugins.registry import LoggerPluginRegistry

from cnli_study.console.job_events import JobEvent, JobState

_PLUGIN_NAME = "cnli-study"
_JOB_STATES = {LogEvent.JOB_INFO: JobState.STARTED, LogEvent.JOB_ERROR: JobState.FAILED}


class LogHandler(LogHandlerBase):
    """Writes a line to `pipe` for each job that starts or fails. Snakemake requires this name."""

    pipe: BinaryIO
    writes_to_stream = writes_to_file = has_formatter = needs_rulegraph = False
    # Snakemake's default filter would drop these events under --quiet.
    has_filter = True

    def emit(self, record: LogRecord) -> None:
        """Send `record` if it is a job event."""
        fields = vars(record)
        if state := _JOB_STATES.get(fields.get("event", "")):
            event = JobEvent(state, fields["rule_name"], next(iter(fields["log"]), None))
            with suppress(BrokenPipeError):  # Outside Linux, Snakemake can outlive the reader.
                self.pipe.write(event.encode_line())


def main() -> int:
    """Run Snakemake as `python -m snakemake` does, and return the process's exit status."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    LogHandler.pipe = os.fdopen(descriptor, "wb", buffering=0)
    sys.argv[:2] = ["snakemake"]
    if not sys.flags.safe_path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        parser, arguments = parse_args(None)
        LoggerPluginRegistry().register_plugin(_PLUGIN_NAME, sys.modules[__name__])
        # A --logger option would replace the loggers that the user or a profile has selected.
        arguments.logger = [*arguments.logger, _PLUGIN_NAME]
        return 0 if args_to_api(arguments, parser) else 1
    except Exception as error:
        print_exception(error)
        return 1


if __name__ == "__main__":
    raise SystemExit(main())
