"""Progress views: a live display for terminals, and one line per finished run for other output."""

from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from cnli_study.console.status import StudyStatus, describe_job_progress
from cnli_study.plan.plan import Run

_MAX_JOB_ROWS = 10
# A terminal with fewer columns shows no progress bar for each job.
_MIN_WIDTH_FOR_BARS = 72


class PlainView:
    """Prints one line for each run that finishes after `status` was taken."""

    def __init__(self, status: StudyStatus) -> None:
        self._reported_runs: set[Run] = set(status.finished_runs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def print_message(self, message: str) -> None:
        """Print a message that stays in the output."""
        print(message, flush=True)

    def show_status(self, status: StudyStatus, current_rule: str) -> None:
        """Print a line for each finished run that has not been reported yet."""
        new_runs = [run for run in status.finished_runs if run not in self._reported_runs]
        self._reported_runs.update(new_runs)
        for finished_count, run in enumerate(
            new_runs, len(status.finished_runs) - len(new_runs) + 1
        ):
            time_suffix = f", {status.remaining_time_text}" if status.remaining_time_text else ""
            self.print_message(
                f"[{finished_count}/{len(status.runs)}] Finished {run.spec.name}{time_suffix}"
            )


def render_status(status: StudyStatus, current_rule: str, terminal_width: int) -> Group:
    """Return a heading, an overall progress bar, a row for each running job, and a footer.

    `current_rule` is the rule that Snakemake started most recently. `terminal_width` is in columns.
    """
    finished_count, run_count = len(status.finished_runs), len(status.runs)
    failure_text = f"{len(status.failed_jobs)} failed" if status.failed_jobs else ""
    progress_text = f"{finished_count} of {run_count} runs finished"
    heading = ", ".join(filter(None, [progress_text, failure_text, status.remaining_time_text]))
    running_jobs = list(status.running_jobs.items())
    job_table = Table.grid(padding=(0, 2))
    progress_width = max(
        (len(describe_job_progress(heartbeat)) for _, heartbeat in running_jobs), default=0
    )
    has_bars = terminal_width >= _MIN_WIDTH_FOR_BARS
    # The run name is truncated, so that the step count stays visible.
    job_table.add_column(
        no_wrap=True,
        overflow="ellipsis",
        max_width=max(8, terminal_width - progress_width - 2 - (18 if has_bars else 0)),
    )
    for run, heartbeat in running_jobs[:_MAX_JOB_ROWS]:
        step = heartbeat.step if heartbeat.rule == "finetune" else 1
        bar_cells = [ProgressBar(heartbeat.step_count or 1, step, width=16)] if has_bars else []
        job_table.add_row(
            Text(run.spec.name), *bar_cells, Text(describe_job_progress(heartbeat), no_wrap=True)
        )
    if running_jobs:
        hidden_count = len(running_jobs) - _MAX_JOB_ROWS
        footer = f"and {hidden_count} more" if hidden_count > 0 else ""
    else:
        footer = (
            "Waiting for a job to start"
            if current_rule in ("", "finetune", "evaluate")
            else f"Running: {current_rule}"
        )
    overall_progress = Table.grid()
    overall_progress.add_row(ProgressBar(run_count, finished_count, width=min(terminal_width, 60)))
    return Group(Text(heading, "bold"), overall_progress, job_table, Text(footer, "dim"))


class LiveView(PlainView):
    """Redraws the status in an interactive terminal, and clears it on exit."""

    def __init__(self, console: Console) -> None:
        self._live = Live(console=console, auto_refresh=False, transient=True)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def print_message(self, message: str) -> None:
        """Print a message above the live display."""
        self._live.console.print(Text(message), soft_wrap=True)

    def show_status(self, status: StudyStatus, current_rule: str) -> None:
        """Redraw the live display."""
        self._live.update(
            render_status(status, current_rule, self._live.console.width), refresh=True
        )


def create_progress_view(status: StudyStatus) -> PlainView:
    """Return a `LiveView` if stdout is an interactive terminal, or else a `PlainView`."""
    console = Console()
    return LiveView(console) if console.is_interactive else PlainView(status)
