"""The closing message of a study, and the check that its outputs overwrite no unrelated file."""

from collections.abc import Iterable
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.outputs import find_user_files
from cnli_study.plan.plan import Plan
from cnli_study.plan.stamps import is_up_to_date


def format_closing_message(plan: Plan, stamp: Path) -> str:
    """Return the study's conclusion and the report's path, or "" if they are not up to date."""
    conclusion_path = plan.output_directory / "answer.txt"
    if not is_up_to_date(conclusion_path, stamp):
        return ""
    conclusion = conclusion_path.read_text(encoding="utf-8")
    return f"\n{conclusion}\nReport: {plan.output_directory / 'report.html'}\n"


def check_output_conflicts(plan: Plan, output_paths: Iterable[str]) -> None:
    """Raise `StudyError` if the study's first execution would overwrite an unrelated file.

    The check applies only while the study has no `stamps` or `data` directory, because until then
    it cannot have written a file at any of `output_paths`.
    """
    if not (
        (plan.output_directory / "stamps").exists() or (plan.study_directory / "data").exists()
    ):
        for path in find_user_files(plan.output_directory, map(Path, output_paths)):
            raise StudyError(
                f"{path} was not written by this study, and would be replaced. Move the file, or "
                "set `study` to another name."
            )
