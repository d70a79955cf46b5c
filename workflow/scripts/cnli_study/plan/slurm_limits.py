"""Bound the time and memory that a retried cluster job requests."""

import re
from collections.abc import Sequence

from cnli_study.plan.slurm_status import query_scontrol

_MAX_RETRY_FACTOR = 4
_MAX_RETRY_MINUTES = 48 * 60


def scale_request(first_request: int, attempt: int) -> int:
    """Return `first_request` multiplied by the 1-based `attempt`, up to a fixed factor."""
    return first_request * min(attempt, _MAX_RETRY_FACTOR)


def scale_time_limit(first_minutes: int, attempt: int) -> int:
    """Return the time limit of `attempt` in minutes. Growth stops at a fixed number of minutes."""
    return max(first_minutes, min(scale_request(first_minutes, attempt), _MAX_RETRY_MINUTES))


def query_max_minutes(partitions: Sequence[str], cluster: str | None = None) -> int | None:
    """Return the smallest `MaxTime` of `partitions` in minutes, or None if none has a known one."""
    limits = []
    for partition in partitions:
        max_time = query_scontrol("partition", partition, "MaxTime", cluster)
        if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", max_time or ""):
            days, hours, minutes = map(int, match.groups("0"))
            limits.append((days * 24 + hours) * 60 + minutes)
    # SLURM reads a time limit of 0 as unlimited.
    return min(filter(None, limits), default=None)
