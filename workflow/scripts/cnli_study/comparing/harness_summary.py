"""Read the summary that lm-evaluation-harness writes next to its samples files."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.comparing.evaluation_log import EvaluationLog, LogScore, Settings, parse_number

TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(?:\.\d+)?"
# The keys of a task's configuration that determine its prompts or its answers.
_PROMPT_KEYS = (
    "description",
    "doc_to_text",
    "doc_to_choice",
    "gen_prefix",
    "target_delimiter",
    "fewshot_delimiter",
)
_SCORING_KEYS = ("output_type", "repeats", "process_results")
# These aggregations take one number for each document, but do not return their mean.
_NON_MEAN_AGGREGATIONS = ("median", "perplexity", "bypass")


@dataclass(frozen=True, eq=False)
class HarnessSummary:
    """The summary of one invocation of the harness. `content` is empty if there is no file."""

    path: Path
    content: Json

    @property
    def model(self) -> str:
        """The name of the evaluated model, or an empty string."""
        return str(self.content.get("model_name") or "")

    def get_entry(self, section: str, task: str) -> Json:
        """Return the mapping that `section` has for a task or group, or an empty one."""
        return (self.content.get(section) or {}).get(task) or {}

    def _get_fewshot_count(self, task: str) -> object:
        default_count = self.get_entry("configs", task).get("num_fewshot")
        return self.content.get("n-shot", {}).get(task, default_count) or 0

    def get_settings(self, task: str) -> Settings:
        """Return the settings with which `task` was evaluated."""
        config, fewshot_count = self.get_entry("configs", task), self._get_fewshot_count(task)
        settings: Settings = {
            "few-shot count": fewshot_count,
            "task version": self.content.get("versions", {}).get(task),
            "task `metadata.version`": (config.get("metadata") or {}).get("version"),
            "chat template": self.content.get("chat_template")
            or self.content.get("chat_template_sha"),
            "system prompt": self.content.get("system_instruction"),
            **{f"prompt setting `{key}`": config.get(key) for key in _PROMPT_KEYS},
            **{f"setting `{key}`": config.get(key) for key in _SCORING_KEYS},
            **{
                f"generation setting `{key}`": value
                for key, value in (config.get("generation_kwargs") or {}).items()
                if key != "seed"
            },
        }
        if settings["task `metadata.version`"] == settings["task version"]:
            del settings["task `metadata.version`"]
        if fewshot_count and settings["chat template"]:
            settings["setting `fewshot_as_multiturn`"] = self.content.get("fewshot_as_multiturn")
        return settings

    def get_prompt_seeds(self, task: str) -> str:
        """Return the seeds that select the few-shot examples of `task`, if it has any."""
        config = self.content.get("config") or {}
        seeds = [config.get(key) for key in ("fewshot_seed", "random_seed", "numpy_seed")]
        return str(seeds) if self._get_fewshot_count(task) else ""

    def get_aggregation(self, task: str, metric: str) -> object:
        """Return the name or source of a metric's aggregation, or None if it has the default."""
        return self._find_config(task, "metric_list", "metric", metric).get("aggregation")

    def _find_config(self, task: str, list_key: str, name_key: str, name: str) -> Json:
        configs = self.get_entry("configs", task).get(list_key) or []
        return next((config for config in configs if config.get(name_key) == name), {})

    def create_score(self, task: str, score_name: str) -> LogScore:
        """Return what the summary declares about the score `METRIC,FILTER` of a task or group."""
        metric, _, filter_name = score_name.rpartition(",")
        results = self.get_entry("results", task) or self.get_entry("groups", task)
        metric_options = self._find_config(task, "metric_list", "metric", metric)
        filter_config = self._find_config(task, "filter_list", "name", filter_name)
        return LogScore(
            reported=parse_number(results[score_name]) if score_name in results else None,
            is_mean=(self.get_aggregation(task, metric) or metric) not in _NON_MEAN_AGGREGATIONS,
            higher_is_better=self.get_entry("higher_is_better", task).get(
                metric, metric_options.get("higher_is_better")
            ),
            settings={
                f"filter `{filter_name}`": filter_config.get("filter"),
                **{
                    f"metric option `{key}`": value
                    for key, value in metric_options.items()
                    if key not in ("metric", "aggregation", "higher_is_better")
                },
            },
        )

    def build_group_logs(self, task_logs: Mapping[str, EvaluationLog]) -> list[EvaluationLog]:
        """Return a log for each group of which `task_logs` has at least one task."""
        member_names = self.content.get("group_subtasks") or {}

        def build_log(name: str, ancestors: tuple[str, ...]) -> EvaluationLog:
            if name in task_logs:
                return task_logs[name]
            if not member_names.get(name) or name in ancestors:
                return EvaluationLog(self.path, name, self.model, missing_members=[name])
            members = [build_log(member, (*ancestors, name)) for member in member_names[name]]
            log = EvaluationLog(self.path, name, self.model, members=members)
            log.missing_members = [task for member in members for task in member.missing_members]
            log.settings = {"list of subtasks": sorted(member_names[name])}
            for score_name in self.get_entry("results", name) | self.get_entry("groups", name):
                if "," in score_name and "_stderr," not in score_name:
                    score = log.scores[score_name] = self.create_score(name, score_name)
                    score.is_mean = all(
                        task_log.scores[score_name].is_mean
                        for task_log in log.find_task_logs(score_name)
                    )
            return log

        logs = [build_log(name, ()) for name in member_names if name not in task_logs]
        return [log for log in logs if any(part.samples for part in log.iterate_descendants())]


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise StudyError(f"Cannot read {path}: {error}. Check that it is complete.") from error


def find_summary(directory: Path, timestamp: str | None) -> HarnessSummary:
    """Return the summary of the samples files in `directory` whose names have `timestamp`.

    The harness names it `results_TIME.json`, or `NAME_TIME.json` with `--output_path NAME.json`.
    If no name has the timestamp, the files were renamed, and the content identifies the summary.

    Raises:
        StudyError: A candidate is not valid JSON, or there are several summaries.
    """
    json_paths = sorted(directory.glob("[!.]*.json"))
    candidates = [path for path in json_paths if timestamp and timestamp in path.name] or [
        path for path in json_paths if not (timestamp and re.search(TIMESTAMP_PATTERN, path.name))
    ]
    summaries = [
        HarnessSummary(path, content)
        for path in candidates
        if isinstance(content := _read_json(path), dict)
        and content.keys() & {"configs", "higher_is_better", "n-shot"}
    ]
    if summaries[1:]:
        raise StudyError(
            f"{summaries[0].path} and {summaries[1].path} could both be the summary of one samples "
            "file. Keep the file names that lm-evaluation-harness wrote, and remove copies."
        )
    return summaries[0] if summaries else HarnessSummary(directory, {})
