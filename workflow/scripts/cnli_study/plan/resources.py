"""Rough estimates of the threads, memory, time and disk space that jobs and studies need."""

import math
from functools import cached_property
from pathlib import Path

from cnli_study.base import machine
from cnli_study.base.gpus import list_visible_gpus, query_shareable_bytes
from cnli_study.config.schema import Study
from cnli_study.domain.contamination import read_card_datasets
from cnli_study.domain.model_files import ROBERTA_BASE_PARAMETERS, count_parameters
from cnli_study.domain.model_source import ModelSource, read_model_source
from cnli_study.domain.tasks import NLI
from cnli_study.learners.gpu_memory import GpuMemoryEstimator
from cnli_study.learners.kind import LearnerKind, Workload
from cnli_study.plan.plan import Plan, PlannedModel, Run
from cnli_study.plan.tables import Table
from cnli_study.store.digests import DigestCache
from cnli_study.store.lookup import StoredRun

# The ratio of the time to train on one row to the time to predict one row.
_PREDICTION_SPEEDUP = 3
# The time for imports, model loading and checkpoint writing in a run's two jobs together.
OVERHEAD_SECONDS_PER_RUN = 20
_MAX_AUTO_JOBS_PER_GPU = 4
# `jobs_per_gpu: auto` reserves this multiple of a job's estimated GPU memory.
_GPU_MEMORY_SAFETY_FACTOR = 1.5
# A high estimate of the mean row length in an NLI batch. Other tasks assume `max_length`.
_NLI_TOKENS_PER_ROW = 64


class ResourceEstimator:
    """Estimates the resources of a plan's jobs, from exact counts where those are available.

    `cluster_gpu_count` is the number of GPUs that cluster jobs use at once, or 0 for local jobs.
    Time limits and memory requests are those of a job's first attempt.
    """

    def __init__(self, plan: Plan, study: Study, cluster_gpu_count: int = 0) -> None:
        self.plan, self.study, self.cluster_gpu_count = plan, study, cluster_gpu_count
        # Exact row counts, keyed by table digest.
        self.exact_row_counts: dict[str, int] = {}
        self._models = {model.name: model for model in plan.models}
        self._model_metadata: dict[str, ModelSource] = {}
        self._first_run_per_model = [*{run.name.model: run for run in plan.runs[::-1]}.values()]

    @cached_property
    def _gpu_ids(self) -> list[str]:
        device = self.study.device
        return [] if device == "cpu" else list_visible_gpus(is_required=device == "cuda")

    @property
    def gpu_count(self) -> int:
        """The number of GPUs on this machine that the study may use."""
        return len(self._gpu_ids)

    @cached_property
    def _shareable_gpu_bytes(self) -> float:
        """The least free memory of any GPU, read once, before the study's jobs allocate any."""
        return min(query_shareable_bytes(self._gpu_ids))

    @cached_property
    def _largest_gpu_runs(self) -> list[Run]:
        """The run with the largest batch size of each model that uses a GPU."""
        runs = sorted(self.plan.runs, key=lambda run: run.spec.recipe.batch_size)
        return [
            run
            for name, run in {run.name.model: run for run in runs}.items()
            if self._models[name].kind.uses_gpu(self._models[name].entry)
        ]

    def _read_model_metadata(self, model: PlannedModel) -> ModelSource:
        if not model.kind.uses_pretrained_model:
            return {"model": model.kind.name, "parameters": 1}
        if fetched_directory := DigestCache(self.plan.study_directory).locate(model.directory):
            return read_model_source(fetched_directory)
        if not model.sha256:
            return {"model": model.location.partition("@")[0]}
        source_directory = Path(model.location)
        return {
            "model": source_directory.name,
            "parameters": count_parameters(source_directory),
            "datasets": read_card_datasets(source_directory),
        }

    def get_model_metadata(self, model_name: str) -> ModelSource:
        """Return the model's `source.json` if it is fetched, or else the metadata available.

        A local model has `model`, `parameters` and `datasets`. A Hub model has only `model`.
        """
        model, metadata = self._models[model_name], self._model_metadata.get(model_name)
        if metadata is None or ("parameters" not in metadata and model.directory.exists()):
            self._model_metadata[model_name] = self._read_model_metadata(model)
        return self._model_metadata[model_name]

    def get_pretrained_sources(self) -> dict[str, ModelSource]:
        """Return `get_model_metadata` of each pretrained model, by name."""
        return {
            name: self.get_model_metadata(name)
            for name, model in self._models.items()
            if model.kind.uses_pretrained_model
        }

    def has_parameter_count(self, model_name: str) -> bool:
        """Return whether the model's parameter count is known."""
        return bool(self.get_model_metadata(model_name).get("parameters"))

    def estimate_parameter_count(self, run: Run) -> int:
        """Return the parameter count of the run's model, or roberta-base's if it is unknown."""
        return int(
            self.get_model_metadata(run.name.model).get("parameters") or ROBERTA_BASE_PARAMETERS
        )

    def estimate_row_count(self, table: Table) -> int:
        """Return the table's exact row count if its file exists, and otherwise an estimate."""
        if table.digest not in self.exact_row_counts and self.plan.get_table_path(table).exists():
            # A local import, so that a dry run of a new study does not load pandas.
            from cnli_study.data.metadata import read_examples_metadata

            self.exact_row_counts[table.digest] = read_examples_metadata(
                self.plan.get_table_path(table)
            )["rows"]
        if table.digest in self.exact_row_counts:
            return self.exact_row_counts[table.digest]
        # Where possible, derive the estimate from the inputs, whose counts may already be exact.
        if table.operation in ("draw", "cut") and table.arguments["size"] is None:
            return round(
                self.estimate_row_count(table.inputs[1]) * float(table.arguments.get("times", 1))
            )
        if table.operation == "placebo":
            return self.estimate_row_count(table.inputs[0])
        if table.operation == "with_base":
            return sum(map(self.estimate_row_count, table.inputs))
        if table.operation == "fraction":
            return round(self.estimate_row_count(table.inputs[0]) * float(table.arguments["share"]))
        return table.estimated_row_count

    def estimate_trained_rows(self, run: Run) -> int:
        """Return the number of training rows that the run processes over all epochs."""
        return self.estimate_row_count(run.step_count_table) * self.study.epochs

    def estimate_validated_rows(self, run: Run) -> int:
        """Return the number of rows that the run predicts over all of its validation passes."""
        tables = list(self.plan.selection_tables.values())
        tables += [run.train_set.validation] if "in_domain" in run.spec.rules else []
        step_count = self.estimate_trained_rows(run) // run.spec.recipe.batch_size
        return -(-step_count // self.study.validate_every) * sum(
            map(self.estimate_row_count, tables)
        )

    def estimate_evaluated_rows(self) -> int:
        """Return the number of suite rows that the evaluation of one run predicts.

        This is an upper bound, since selection rules that choose the same step share one pass.
        """
        suite_tables = self.plan.suite_tables
        # `on_suite` scores only the suites that it selects on. Other selections score all suites.
        full_pass_count = len(set(self.study.selection) - {"on_suite"})
        tables = [*suite_tables.values()] * full_pass_count + [
            suite_tables[name] for name in self.plan.selection_tables
        ]
        return sum(map(self.estimate_row_count, tables))

    def _describe_job(self, run: Run, *, is_training: bool) -> tuple[LearnerKind, Workload]:
        """Return the run's kind of learner, and the job's description for the kind's estimates."""
        model, parameter_count = self._models[run.name.model], self.estimate_parameter_count(run)
        uses_gpu = self.study.device != "cpu" and bool(self.cluster_gpu_count or self.gpu_count)
        return model.kind, Workload(model.entry, run.spec, parameter_count, is_training, uses_gpu)

    def estimate_finetune_cost(self, run: Run) -> float:
        """Return the cost of fine-tuning, in units of the time to train on one row."""
        return (
            self.estimate_trained_rows(run)
            + self.estimate_validated_rows(run) / _PREDICTION_SPEEDUP
        )

    def estimate_evaluation_cost(self, stored_run: StoredRun | None = None) -> float:
        """Return the cost of evaluating a run, in units of the time to train on one row.

        With `stored_run`, only the suites that it has yet to score are counted.
        """
        if stored_run is None:
            return self.estimate_evaluated_rows() / _PREDICTION_SPEEDUP
        pending_tables = (
            self.plan.suite_tables[name]
            for suite_names in stored_run.pending_suites_by_step.values()
            for name in suite_names
        )
        return sum(map(self.estimate_row_count, pending_tables)) / _PREDICTION_SPEEDUP

    def estimate_finetune_minutes(self, run: Run) -> int:
        """Return the time limit of the run's `finetune` job, in minutes."""
        kind, workload = self._describe_job(run, is_training=True)
        return round(kind.estimate_minutes(workload, self.estimate_finetune_cost(run)))

    def estimate_evaluation_minutes(self, run: Run) -> int:
        """Return the time limit of the run's `evaluate` job, in minutes."""
        kind, workload = self._describe_job(run, is_training=False)
        return round(kind.estimate_minutes(workload, self.estimate_evaluation_cost()))

    def estimate_finetune_mb(self, run: Run) -> int:
        """Return the memory request of the run's `finetune` job, in megabytes."""
        kind, workload = self._describe_job(run, is_training=True)
        return round(kind.estimate_memory_mb(workload))

    def estimate_evaluation_mb(self, run: Run) -> int:
        """Return the memory request of the run's `evaluate` job, in megabytes."""
        kind, workload = self._describe_job(run, is_training=False)
        return round(kind.estimate_memory_mb(workload))

    @property
    def max_finetune_mb(self) -> int:
        """The largest first-attempt memory request of a `finetune` job, in megabytes."""
        return max(map(self.estimate_finetune_mb, self._first_run_per_model))

    def _estimate_gpu_bytes(self, run: Run) -> float:
        """Return the peak GPU memory of the run's jobs, or infinity if its kind has no estimate."""
        kind, workload = self._describe_job(run, is_training=True)
        if not isinstance(kind, GpuMemoryEstimator):
            return math.inf
        tokens_per_row = self.study.max_length
        if self.study.task.inputs == NLI.inputs:
            tokens_per_row = min(tokens_per_row, _NLI_TOKENS_PER_ROW)
        return kind.estimate_gpu_bytes(workload, tokens_per_row)

    def estimate_jobs_per_gpu(self) -> int:
        """Return `jobs_per_gpu` as an integer, assuming roberta-base's size for an unknown one."""
        if self.study.jobs_per_gpu != "auto":
            return self.study.jobs_per_gpu
        if self.cluster_gpu_count or not (self.gpu_count and self._largest_gpu_runs):
            return 1
        job_bytes = max(map(self._estimate_gpu_bytes, self._largest_gpu_runs))
        limits = (
            _MAX_AUTO_JOBS_PER_GPU,
            machine.count_cores() / self.thread_count / self.gpu_count,
            self._total_memory_mb / self.max_finetune_mb / self.gpu_count,
            self._shareable_gpu_bytes / (_GPU_MEMORY_SAFETY_FACTOR * job_bytes),
        )
        return max(1, int(min(limits)))

    def resolve_jobs_per_gpu(self) -> int:
        """Return `jobs_per_gpu` for a job that starts now. `auto` is 1 while a size is unknown."""
        if self.study.jobs_per_gpu == "auto" and not all(
            self.has_parameter_count(run.name.model) for run in self._largest_gpu_runs
        ):
            return 1
        return self.estimate_jobs_per_gpu()

    @property
    def parallel_job_count(self) -> int:
        """The number of training jobs that run at once on this machine.

        On a CPU, concurrent single-threaded jobs are the most efficient, so this is one job per
        core as far as memory allows.
        """
        if self.gpu_count:
            return self.gpu_count * self.estimate_jobs_per_gpu()
        max_jobs_in_memory = int(self._total_memory_mb // self.max_finetune_mb)
        return max(1, min(machine.count_cores(), max_jobs_in_memory, len(self.plan.runs)))

    @cached_property
    def _total_memory_mb(self) -> float:
        return machine.get_memory_limit_bytes() / 1e6

    @property
    def thread_count(self) -> int:
        """The number of CPU threads for each training or evaluation job."""
        default_count = 1 if self.gpu_count else machine.count_cores() // self.parallel_job_count
        return min(self.study.threads_per_job or default_count, machine.count_cores())

    def estimate_disk_bytes(self, runs: list[Run]) -> int:
        """Return the peak disk usage of `runs`: retained weights, predictions and resume state."""
        weight_bytes, state_sizes = 0.0, []
        for run in runs:
            kind, workload = self._describe_job(run, is_training=True)
            usage = kind.estimate_disk_usage(workload)
            retained_count = {"all": len(run.spec.rules), "in_domain": 1, "none": 0}[
                self.study.keep
            ]
            weight_bytes += retained_count * usage.checkpoint_bytes
            state_sizes.append(usage.state_bytes)
        # Only running jobs have resume state. Assume that the largest ones run at the same time.
        state_bytes = sum(
            sorted(state_sizes, reverse=True)[: self.cluster_gpu_count or self.parallel_job_count]
        )
        bytes_per_row = 13 + 4 * len(self.study.task.labels)
        return (
            round(weight_bytes + state_bytes)
            + len(runs) * bytes_per_row * self.estimate_evaluated_rows()
        )
