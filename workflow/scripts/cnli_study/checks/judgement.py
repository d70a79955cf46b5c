"""Turn the evidence on comparisons into verdicts that have passed every validity check."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from cnli_study.checks.evidence import Evidence
from cnli_study.checks.registry import CheckOutcome, Finding, run_checks
from cnli_study.domain.contrasts import CheckRecord, ContrastRecord
from cnli_study.domain.outcomes import OVERALL_SLICE
from cnli_study.stats.verdicts import ContrastResult, compute_family_alphas

QUALIFIER_SEPARATOR = "; "
# This check's qualifier comes last, so that the report can replace it with a detailed one.
_LABEL_BIAS_CHECK = "label_bias"


class Judgement(NamedTuple):
    """A comparison's final result, and the finding of each check by name."""

    result: ContrastResult
    findings: dict[str, Finding]


def _apply_checks(evidence: Evidence, result: ContrastResult) -> Judgement:
    findings = run_checks(replace(evidence, known_result=result))

    def select_details(outcome: CheckOutcome) -> dict[str, str]:
        return {name: item.detail for name, item in findings.items() if item.outcome == outcome}

    qualifiers = select_details(CheckOutcome.QUALIFIER)
    names = sorted(qualifiers, key=lambda name: name == _LABEL_BIAS_CHECK)
    result = replace(
        result, qualifiers=QUALIFIER_SEPARATOR.join(map(qualifiers.__getitem__, names))
    )
    if blockers := select_details(CheckOutcome.BLOCKER):
        result = replace(
            result,
            verdict="inconclusive",
            reason=", and ".join(blockers.values()),
            blocked_by=" ".join(blockers),
            prior_matching_outcome="",
        )
    return Judgement(result, findings)


def judge_comparison(evidence: Evidence, *alphas: float) -> Judgement:
    """Judge one comparison. `alphas` are the arguments of `Comparison.compute_result`."""
    return _apply_checks(evidence, evidence.runs.comparison.compute_result(*alphas))


def judge_comparisons(
    evidences: Sequence[Evidence], primary_index: int | None, alpha: float
) -> list[Judgement]:
    """Judge the comparison at `primary_index` at `alpha`, and all others as one family."""
    family = [evidence for index, evidence in enumerate(evidences) if index != primary_index]
    adjusted_alphas = compute_family_alphas(
        [evidence.runs.comparison for evidence in family],
        alpha,
        lambda index, result: bool(_apply_checks(family[index], result).result.blocked_by),
    )
    return [
        judge_comparison(evidence, alpha, *(() if index == primary_index else adjusted_alphas))
        for index, evidence in enumerate(evidences)
    ]


def build_check_records(
    rows: Iterable[ContrastRecord], judgements: Iterable[Judgement], primary_index: int | None
) -> list[CheckRecord]:
    """Return a record for each check of each comparison, in the order of `rows`.

    Unless it is the primary comparison, a slice has only its blockers and qualifiers.
    """
    records: list[CheckRecord] = []
    for index, (row, judgement) in enumerate(zip(rows, judgements, strict=True)):
        lists_all_checks = row["slice"] == OVERALL_SLICE or index == primary_index
        for name, (outcome, detail) in judgement.findings.items():
            if lists_all_checks or outcome in (CheckOutcome.BLOCKER, CheckOutcome.QUALIFIER):
                record: CheckRecord = {
                    "check": name,
                    "outcome": str(outcome),
                    "detail": detail,
                    "arm": row["arm"],
                    "baseline": row["baseline"],
                    "suite": row["suite"],
                    "slice": row["slice"],
                    "metric": row["metric"],
                }
                if "model" in row:
                    record["selection"], record["model"] = row["selection"], row["model"]
                records.append(record)
    return records
