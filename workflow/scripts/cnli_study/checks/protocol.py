"""Check that a comparison follows its study's preregistration."""

from cnli_study.checks.evidence import Evidence
from cnli_study.checks.registry import Finding, qualify_verdict, register_check


@register_check("The analysis is the preregistered one")
def check_preregistration(evidence: Evidence) -> Finding | None:
    """Qualify a verdict whose question or sample size was chosen after results were known."""
    protocol, phrases = evidence.protocol, []
    if protocol.is_exploratory:
        phrases.append("in an exploratory analysis")
    if protocol.extension:
        planned_count, current_count = protocol.extension
        phrases.append(
            f"after a change from {planned_count} to {current_count} trials"
            if planned_count != current_count
            else "after a change of subsamples"
        )
    return qualify_verdict(*phrases)


@register_check("All planned runs have finished")
def check_finished_study(evidence: Evidence) -> Finding | None:
    """Qualify a verdict on partial results, since stopping at one inflates the error rate."""
    protocol = evidence.protocol
    if protocol.finished_run_count == protocol.planned_run_count:
        return None
    return qualify_verdict(
        f"provisionally, after {protocol.finished_run_count} of {protocol.planned_run_count} runs"
    )
