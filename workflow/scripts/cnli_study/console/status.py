"""Compute a study's progress from its files only, so that it can be queried while it runs."""

from dataclasses import dataclass
from enum import IntEnum
from statistics import median

from cnli_study.base.files import Json
from cnli_study.base.formatting import format_count, format_duration
from cnli_study.config.schema import Study
from cnli_study.migration.directories import open_study
from cnli_study.plan.plan import Run
from cnli_study.plan.resources import OVERHEAD_SECONDS_PER_RUN, ResourceEstimator
from cnli_study.plan.reuse import RunReusePlan
from cnli_study.store.heartbeat import Heartbeat, read_heartbeat

# A running job is timed only after this many steps, because the first steps are slower.
_MIN_TIMED_STEPS = 5
# Only this many recent timings are used, because a machine's throughput changes with its load.
_TIMING_WINDOW_SIZE = 3


def describe_job_progress(heartbeat: Heartbeat) -> str:
    """Return `starting`, `step K of N` or `scoring` for a running job."""
    if heartbeat.rule == "evaluate":
        return "scoring"
    return (
        f"step {heartbeat.step:,} of {heartbeat.step_count:,}"
        if heartbeat.step_count
        else "starting"
    )


@dataclass(frozen=True)
class StudyStatus:
    """A snapshot of a study's progress."""

    study_name: str
    # The runs of the selected part, up to the next interim analysis.
    runs: list[Run]
    finished_runs: list[Run]
    running_jobs: dict[Run, Heartbeat]
    failed_jobs: dict[Run, Heartbeat]
    # An estimate, which is None until a run has been timed.
    remaining_seconds: float | None

    @property
    def remaining_time_text(self) -> str:
        """The estimated remaining time as a phrase, or "" if it is zero or unknown."""
        return (
            f"about {format_duration(self.remaining_seconds)} left"
            if self.remaining_seconds
            else ""
        )

    def to_json(self) -> Json:
        """Return the content of `status --json`."""
        jobs = [
            {
                "run": run.spec.name,
                **{
                    key: heartbeat.to_json()[key]
                    for key in ("rule", "step", "steps", "log", "cause")
                },
            }
            for run, heartbeat in (self.running_jobs | self.failed_jobs).items()
        ]
        return {
            "study": self.study_name,
            "runs": len(self.runs),
            "finished": len(self.finished_runs),
            "running": len(self.running_jobs),
            "failed": len(self.failed_jobs),
            "seconds_left": self.remaining_seconds and round(self.remaining_seconds),
            "jobs": jobs,
        }

    def format_lines(self) -> list[str]:
        """Return a summary line, followed by an entry for each running or failed job."""
        summary_parts = [
            f"{len(self.finished_runs):,} of {format_count(len(self.runs), 'run')} finished",
            f"{len(self.running_jobs)} running",
            f"{len(self.failed_jobs)} failed",
            self.remaining_time_text,
        ]
        return [
            f"{self.study_name}: {', '.join(filter(None, summary_parts))}.",
            *(
                f"  {run.spec.name}: {describe_job_progress(heartbeat)}"
                for run, heartbeat in self.running_jobs.items()
            ),
            *(
                f"  {run.spec.name} failed: {heartbeat.error_message}"
                + (f"\n    Log: {heartbeat.log}" if heartbeat.log else "")
                for run, heartbeat in self.failed_jobs.items()
            ),
        ]


class TimingSource(IntEnum):
    """The origin of a timing. A lower value is more likely to represent this machine."""

    HEARTBEAT = 0
    STORED = 1
    IMPORTED = 2


@dataclass(frozen=True)
class RunTiming:
    """The measured speed of one run."""

    source: TimingSource
    # The unit of work is the cost of training on one row.
    seconds_per_row: float


def _estimate_seconds_per_row(timings: list[RunTiming]) -> float:
    """Return the median of the latest timings from the best source. `timings` is oldest first."""
    best_source = min(timing.source for timing in timings)
    return median(
        [timing.seconds_per_row for timing in timings if timing.source == best_source][
            -_TIMING_WINDOW_SIZE:
        ]
    )


class StatusMonitor:
    """Polls a study's store and heartbeats, and keeps timings between polls."""

    def __init__(self, study: Study) -> None:
        self.study, self.plan = study, open_study(study)
        self.reuse_plan = RunReusePlan(self.plan, study)
        self._resource_estimator = ResourceEstimator(self.plan, study)
        self._stored_runs = dict(self.reuse_plan.stored_runs)
        self._finished_runs = set(self.reuse_plan.finished_runs)
        self._timings: dict[Run, RunTiming] = {}
        self._max_concurrency = 0

    def _record_timing(
        self, run: Run, source: TimingSource, seconds: float, completed_fraction: float = 1.0
    ) -> None:
        """Record that `completed_fraction` of the run's training took `seconds`."""
        self._timings[run] = RunTiming(
            source,
            seconds / completed_fraction / self._resource_estimator.estimate_finetune_cost(run),
        )

    def _estimate_remaining_seconds(
        self, pending_runs: list[Run], running_jobs: dict[Run, Heartbeat]
    ) -> float | None:
        """Return the wall time that `pending_runs` need, or None if no run has been timed."""
        completed_fractions = {
            run: heartbeat.step / heartbeat.step_count
            for run, heartbeat in running_jobs.items()
            if heartbeat.step_count
        }
        for run, fraction in completed_fractions.items():
            if running_jobs[run].step >= _MIN_TIMED_STEPS:
                self._record_timing(
                    run, TimingSource.HEARTBEAT, running_jobs[run].seconds, fraction
                )
        untimed_records = {
            run: stored_run.record
            for run, stored_run in self._stored_runs.items()
            if run not in self._timings
        }
        for run, record in sorted(untimed_records.items(), key=lambda item: item[1].finish_time):
            self._record_timing(
                run,
                TimingSource.IMPORTED if record.imported else TimingSource.STORED,
                record.seconds,
            )
        if not self._timings:
            return None
        # A model that has no timing yet uses the timings of all models.
        rates_by_model = {
            model: _estimate_seconds_per_row(
                [timing for run, timing in self._timings.items() if run.name.model == model]
                or list(self._timings.values())
            )
            for model in {run.name.model for run in pending_runs}
        }

        def estimate_run_seconds(run: Run) -> float:
            remaining_fraction = (
                0 if run in self._stored_runs else 1 - completed_fractions.get(run, 0)
            )
            remaining_work = remaining_fraction * self._resource_estimator.estimate_finetune_cost(
                run
            )
            seconds_per_row = rates_by_model[run.name.model]
            # Without an `evaluate` job, the training time already includes prediction.
            if not self._resource_estimator.plan.get_model(run).kind.saves_checkpoints:
                return remaining_work * seconds_per_row
            remaining_work += self._resource_estimator.estimate_evaluation_cost(
                self._stored_runs.get(run)
            )
            overhead_seconds = 0 if run in running_jobs else OVERHEAD_SECONDS_PER_RUN
            return remaining_work * seconds_per_row + overhead_seconds

        run_seconds = list(map(estimate_run_seconds, pending_runs))
        return max(
            *run_seconds,
            sum(run_seconds)
            / (self._max_concurrency or self._resource_estimator.parallel_job_count),
        )

    def poll_status(self) -> StudyStatus:
        """Read the store and the heartbeats, and return the study's current status."""
        runs = self.reuse_plan.required_runs
        heartbeats = {
            run: read_heartbeat(run.spec) for run in runs if run not in self._finished_runs
        }
        self.reuse_plan.store.digest_cache.refresh()
        for run in (run for run in heartbeats if run.spec.link.is_symlink()):
            if stored_run := self.reuse_plan.store.lookup(run.spec):
                self._stored_runs[run] = stored_run
                self._finished_runs |= set() if stored_run.pending_targets else {run}
        pending_runs = [run for run in runs if run not in self._finished_runs]
        running_jobs = {
            run: heartbeat
            for run in pending_runs
            if (heartbeat := heartbeats[run]) and not heartbeat.error_message
        }
        failed_jobs = {
            run: heartbeat
            for run in pending_runs
            if (heartbeat := heartbeats[run]) and heartbeat.error_message
        }
        finished_runs = [run for run in runs if run in self._finished_runs]
        self._max_concurrency = max(self._max_concurrency, len(running_jobs))
        remaining_seconds = (
            self._estimate_remaining_seconds(pending_runs, running_jobs) if pending_runs else 0
        )
        return StudyStatus(
            self.study.study, runs, finished_runs, running_jobs, failed_jobs, remaining_seconds
        )
