"""Recover the measurements that an earlier release's audit has only as the text of a warning."""

import re

from cnli_study.domain.audit import StudyAudit

_SMALL_POOL_PATTERN = re.compile(r"The pool of (\S+) is small: two \w+ share about (\d+)%")


def upgrade_audit(audit: StudyAudit) -> StudyAudit:
    """Return `audit` with `pool_overlaps`, which the validity checks read."""
    matches = filter(None, map(_SMALL_POOL_PATTERN.match, audit["warnings"]))
    overlaps = {match[1]: int(match[2]) / 100 for match in matches}
    return audit | {"pool_overlaps": overlaps | audit.get("pool_overlaps", {})}
