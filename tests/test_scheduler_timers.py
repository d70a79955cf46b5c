"""Snakemake's scheduler runs one timed round per timespan, however many jobs have finished."""

from types import SimpleNamespace

from snakemake.scheduling import job_scheduler

from cnli_study.plan import scheduler_timers


def test_timer_starts_only_if_none_is_pending(monkeypatch):
    clock, started_timers = SimpleNamespace(now=0), []

    def create_timer(delay_seconds, _callback):
        return SimpleNamespace(start=lambda: started_timers.append((clock.now, delay_seconds)))

    monkeypatch.setattr(scheduler_timers, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(job_scheduler, "threading", SimpleNamespace(Timer=create_timer))
    scheduler = object.__new__(job_scheduler.JobScheduler)
    scheduler_timers.coalesce_scheduler_timers(scheduler)
    for clock.now, delay_seconds in [(0, 10), (0, 1), (0.5, 1), (1, 1), (1.5, 1), (2, 10), (3, 1)]:
        scheduler._schedule_reevalutation(delay_seconds)
    assert started_timers == [(0, 10), (0, 1), (1, 1), (3, 1)]
