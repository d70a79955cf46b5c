"""Track a study's progress through its interim analyses (the key `looks`).

The `look` job writes the verdict of each interim analysis to a small JSON file. Throughout,
`verdict_paths` maps the trial count of each analysis, in increasing order, to that file.
"""

from pathlib import Path

from cnli_study.base.files import is_complete_file, read_json
from cnli_study.plan.plan import Plan


def should_stop(verdict_path: Path) -> bool:
    """Return whether the verdict at `verdict_path` is conclusive, which ends the study."""
    return bool(read_json(verdict_path)["verdict"] != "inconclusive")


def get_current_trial_count(verdict_paths: dict[int, Path]) -> int:
    """Return the trial count of the first pending or conclusive analysis, or else of the last."""
    candidates = (
        trial_count
        for trial_count, path in verdict_paths.items()
        if not is_complete_file(path) or should_stop(path)
    )
    return next(candidates, max(verdict_paths))


def describe_interim_status(plan: Plan, verdict_paths: dict[int, Path]) -> str:
    """Return a line that names the next interim analysis, or the one that ended the study."""
    trial_count, max_trial_count = get_current_trial_count(verdict_paths), max(verdict_paths)
    analysis_number = list(verdict_paths).index(trial_count) + 1
    analysis = f"interim analysis {analysis_number} of {len(verdict_paths)}"
    size = f"{trial_count} trials ({len(plan.get_first_runs(trial_count))} runs)"
    if is_complete_file(verdict_paths[trial_count]):
        verdict = read_json(verdict_paths[trial_count])["verdict"]
        return f"The study ended at {analysis}, with {size}: {verdict}."
    return (
        f"Next is {analysis}, at {size}. The maximum is {max_trial_count} trials "
        f"({len(plan.runs)} runs)."
    )
