"""Check that the test examples are numerous and independent."""

from cnli_study.base.formatting import format_count
from cnli_study.checks.evidence import Evidence
from cnli_study.checks.registry import (
    Finding,
    block_verdict,
    pass_check,
    qualify_verdict,
    register_check,
    skip_check,
)
from cnli_study.stats.verdicts import MIN_GROUPS


@register_check(
    f"There are at least {MIN_GROUPS} independent test groups, with copies counted as one",
    f"Use a test set with at least {MIN_GROUPS} independent examples.",
)
def check_independent_examples(evidence: Evidence) -> Finding | None:
    """Block a verdict from too few groups. The intervals already treat copies as one group."""
    runs = evidence.runs
    if not (group_count := runs.comparison.estimate.group_count):
        return qualify_verdict("by an interval over runs alone, without test-set uncertainty")
    if group_count < MIN_GROUPS:
        return block_verdict(f"fewer than {MIN_GROUPS} test groups (only {group_count})")
    if any(outcomes.merged_group is None for outcomes in runs.outcomes):
        return skip_check(
            f"{format_count(group_count, 'group')}, whose text is not available to find copies"
        )
    return pass_check(format_count(group_count, "group"))
