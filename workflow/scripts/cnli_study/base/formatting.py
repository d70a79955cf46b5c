"""Format counts, lists, durations and percentages for use in sentences."""

import re
from collections.abc import Iterable


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, with a regular plural: "1 run" or "1,200 runs"."""
    return pluralize_phrase(count, f"{noun}[s]")


def pluralize_phrase(count: int, template: str) -> str:
    """Return `count` and `template`, with each `[singular|plural]` or `[s]` resolved for `count`.

    For example, "row[s] [is|are] empty" gives "1 row is empty" or "2 rows are empty".
    """
    phrase = re.sub(r"\[(?:(\w+)\|)?(\w+)\]", r"\1" if count == 1 else r"\2", template)
    return f"{count:,} {phrase}"


def join_words(items: Iterable[object], conjunction: str = "and") -> str:
    """Return one or more `items` as a list in prose: "a, b and c"."""
    *leading_items, last_item = map(str, items)
    return f"{', '.join(leading_items)} {conjunction} {last_item}" if leading_items else last_item


def format_duration(seconds: float) -> str:
    """Return `seconds` in days or hours if that gives at least 2, otherwise in whole minutes.

    The minimum is "1 minute".
    """
    for unit, unit_seconds in (("days", 86_400), ("hours", 3_600)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return format_count(max(1, round(seconds / 60)), "minute")


def format_percent(proportion: float) -> str:
    """Return `proportion` as a percentage, with extra decimals near 0 and 1: "95%" or "99.75%"."""
    return f"{round(100 * proportion, 1 if 0.01 < proportion < 0.99 else 6):g}%"
