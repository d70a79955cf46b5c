"""Run the validity checks before training: stop on leakage, and summarize the other findings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product

from cnli_study.auditing.leakage import find_leaked_example
from cnli_study.auditing.tables import StudyTables
from cnli_study.base.errors import StudyError
from cnli_study.base.formatting import format_count
from cnli_study.checks.evidence import Design, Evidence
from cnli_study.checks.leakage import find_leaks
from cnli_study.checks.registry import CHECKS, CheckOutcome, Finding, run_checks
from cnli_study.config.schema import Experiment
from cnli_study.domain.audit import StudyAudit
from cnli_study.domain.model_source import ModelSource
from cnli_study.domain.selections import SELECTIONS
from cnli_study.plan.plan import Plan

# By check, the evidence that gave each distinct blocker or qualifier.
type DesignFindings = dict[str, dict[Finding, list[Evidence]]]

# The number of distinct findings that are printed for one check.
_MAX_PRINTED_FINDINGS = 3


def _list_arm_pairs(study: Experiment) -> list[tuple[str, str]]:
    """Return the compared pairs of arms. An arm that is in none is paired with itself."""
    pairs = [(pair.arm, pair.baseline) for pair in study.contrasts]
    if sweep := study.sweep:
        pairs += [
            (sweep.get_arm_name(sweep.arm, fraction), sweep.get_arm_name(sweep.baseline, fraction))
            for fraction in [*sweep.fractions, 1]
        ]
    compared_names = {name for pair in pairs for name in pair}
    pairs += [(arm.name, arm.name) for arm in study.arms if arm.name not in compared_names]
    return list(dict.fromkeys(pairs))


def _iterate_designs(
    plan: Plan, audit: StudyAudit, model_sources: Mapping[str, ModelSource]
) -> Iterator[Design]:
    train_sets = {
        arm.name: [train_set.name for train_set in plan.get_train_sets(arm.name)]
        for arm in plan.study.arms
    }
    for model_name, study in plan.study.studies_by_model.items():
        source = model_sources.get(model_name)
        for selection, suite in product(study.selection, study.suites):
            if SELECTIONS[selection].validates_on != "suite" or suite.name in study.select_on:
                yield Design(study, audit, train_sets, [suite.name], selection, source)


def run_design_checks(
    plan: Plan, audit: StudyAudit, model_sources: Mapping[str, ModelSource]
) -> DesignFindings:
    """Run the registry on every contrast, suite, selection and model of `plan`.

    `model_sources` has what is known about each pretrained model, by name.
    """
    findings: DesignFindings = defaultdict(lambda: defaultdict(list))
    designs = _iterate_designs(plan, audit, model_sources)
    for design, pair in product(designs, _list_arm_pairs(plan.study)):
        evidence = Evidence(*pair, design)
        for name, finding in run_checks(evidence).items():
            if finding.outcome in (CheckOutcome.BLOCKER, CheckOutcome.QUALIFIER):
                findings[name][finding].append(evidence)
    return {name: dict(findings[name]) for name in CHECKS if name in findings}


def raise_on_leakage(findings: DesignFindings, tables: StudyTables | None = None) -> None:
    """Raise `StudyError` if leaked data or a contaminated model blocks a verdict.

    With `tables`, the message quotes a leaked example, which audit.json must not contain.
    """
    for name in ("leakage", "contamination"):
        for finding, (evidence, *_) in findings.get(name, {}).items():
            if finding.outcome is not CheckOutcome.BLOCKER:
                continue
            example_text = ""
            if name == "leakage" and tables:
                leak = find_leaks(evidence)[0]
                data = tables.training_sets if leak.role == "training" else tables.validation_sets
                texts = find_leaked_example(data[leak.train_set], tables.suites[leak.suite])
                example = " / ".join(f'"{text[:200]}"' for text in texts)
                example_text = f", such as {example} (ignoring case and punctuation)"
            raise StudyError(f"Leakage: {finding.detail}{example_text}. {CHECKS[name].remedy}")


def _is_deliberate_subset(evidence: Evidence) -> bool:
    arms = {arm.name: arm for arm in evidence.design.study.arms}
    arm, baseline = (arms[name] for name in evidence.arms)
    return arm.is_subset_of(baseline) or baseline.is_subset_of(arm)


def format_design_warnings(findings: DesignFindings) -> list[str]:
    """Return one warning for each distinct finding, up to `_MAX_PRINTED_FINDINGS` for a check."""
    warnings = []
    for name, evidence_by_finding in findings.items():
        lines = []
        for finding, all_evidence in evidence_by_finding.items():
            pairs = dict.fromkeys(
                evidence.arms
                for evidence in all_evidence
                # The user chose a subset's smaller size, so only its verdict mentions it.
                if not (name == "equal_data" and _is_deliberate_subset(evidence))
            )
            if not pairs:
                continue
            subject = " against ".join(dict.fromkeys(next(iter(pairs))))
            if len(pairs) > 1:
                subject += f", and {format_count(len(pairs) - 1, 'other contrast')},"
            is_blocker = finding.outcome is CheckOutcome.BLOCKER
            effect = "no verdict" if is_blocker else "a qualified verdict"
            lines.append(f"{subject} will get {effect}: {finding.detail}.")
        if (omitted_count := len(lines) - _MAX_PRINTED_FINDINGS) > 0:
            lines[_MAX_PRINTED_FINDINGS:] = [
                f"The check `{name}` has {format_count(omitted_count, 'more finding')}."
            ]
        # The remedies of these checks apply only to their blockers.
        if lines and name not in ("leakage", "contamination"):
            lines[-1] = f"{lines[-1]} {CHECKS[name].remedy}".rstrip()
        warnings += lines
    return warnings
