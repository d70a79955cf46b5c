"""The registry of validity checks, which studies, `analyse`, `compare` and `plan` all run."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from cnli_study.checks.evidence import Evidence, MissingEvidenceError


class CheckOutcome(StrEnum):
    """The effect of a check on a verdict. The values are those of `outcome` in checks.tsv."""

    BLOCKER = "blocker"
    QUALIFIER = "qualifier"
    PASSED = "passed"
    NOT_CHECKED = "not checked"


class Finding(NamedTuple):
    """The result of one check on one comparison."""

    outcome: CheckOutcome
    detail: str = ""


def block_verdict(cause: str) -> Finding:
    """Withhold the verdict. `cause` is a clause that completes "There is no verdict: ..."."""
    return Finding(CheckOutcome.BLOCKER, cause)


def qualify_verdict(*phrases: str) -> Finding | None:
    """Add the non-empty `phrases` to the verdict's sentence, or return None if there are none.

    Each completes "A does better than B on the test set, ...", as "with 6 times its rows" does.
    """
    detail = ", ".join(dict.fromkeys(filter(None, phrases)))
    return Finding(CheckOutcome.QUALIFIER, detail) if detail else None


def pass_check(measurement: str) -> Finding:
    """Leave the verdict unchanged, and record the `measurement` in checks.tsv."""
    return Finding(CheckOutcome.PASSED, measurement)


def skip_check(cause: str) -> Finding:
    """Record that the evidence cannot decide the check, because of `cause`."""
    return Finding(CheckOutcome.NOT_CHECKED, cause)


# A function returns None if its check passes.
type CheckFunction = Callable[[Evidence], Finding | None]


class Check(NamedTuple):
    """A registered check."""

    function: CheckFunction
    # The statement that holds if the check passes.
    requirement: str
    # The advice that follows a blocker. It is empty if more trials are the remedy.
    remedy: str


CHECKS: dict[str, Check] = {}


def register_check(requirement: str, remedy: str = "") -> Callable[[CheckFunction], CheckFunction]:
    """Return a decorator that registers the function `check_NAME` as the check `NAME`."""

    def add_check(function: CheckFunction) -> CheckFunction:
        CHECKS[function.__name__.removeprefix("check_")] = Check(function, requirement, remedy)
        return function

    return add_check


def run_checks(evidence: Evidence) -> dict[str, Finding]:
    """Return the finding of every check, by name."""
    return {name: _run_check(check, evidence) for name, check in CHECKS.items()}


def _run_check(check: Check, evidence: Evidence) -> Finding:
    try:
        return check.function(evidence) or Finding(CheckOutcome.PASSED)
    except MissingEvidenceError as error:
        return skip_check(str(error))
