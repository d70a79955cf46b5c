"""Keep the timers of Snakemake's scheduler from accumulating.

Each scheduling round starts a timer that triggers another round, and each finished job triggers a
round too. While jobs are waiting, Snakemake 9.27 therefore runs N rounds per second once N jobs
have finished, and each round reads the size of every waiting job's inputs.
"""

import time

# The spelling is Snakemake's.
_METHOD_NAME = "_schedule_reevalutation"


def coalesce_scheduler_timers(scheduler: object) -> None:
    """Make Snakemake's `JobScheduler` start no timer while one with the same delay is pending.

    A scheduler without the expected method is left unchanged, because only CPU time is affected.
    """
    if not (start_timer := getattr(scheduler, _METHOD_NAME, None)):
        return
    deadlines_by_delay: dict[float, float] = {}

    def start_timer_unless_pending(delay_seconds: float) -> None:
        if (now := time.monotonic()) >= deadlines_by_delay.get(delay_seconds, now):
            deadlines_by_delay[delay_seconds] = now + delay_seconds
            start_timer(delay_seconds)

    setattr(scheduler, _METHOD_NAME, start_timer_unless_pending)
