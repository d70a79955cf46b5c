"""The input files and the spec of each workflow job, given the wildcards of its output path.

Snakemake passes wildcards as keyword arguments, so the parameters `name` and `digest` of the job
builders must match the wildcard names in the rules.
"""

from dataclasses import dataclass
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.config.corpus import Corpus, CorpusFile
from cnli_study.config.schema import Study
from cnli_study.data.sources import get_source_path
from cnli_study.domain.job_specs import (
    DownloadSpec,
    FetchModelSpec,
    JobSpec,
    RunJobSpec,
    TableSpec,
    TokenizeSpec,
)
from cnli_study.domain.runs import Execution
from cnli_study.plan.plan import Plan, Run
from cnli_study.plan.tables import Table


@dataclass(frozen=True)
class Job[SpecT: JobSpec]:
    """The input paths and the arguments of one Snakemake job."""

    inputs: list[str]
    # Passed to the job as JSON. Its `output` key is the job's output path.
    spec: SpecT

    def get_required_inputs(self) -> list[str]:
        """Return the input paths to declare to Snakemake.

        If the output exists, missing inputs are omitted, since rebuilding one would rerun the job.
        """
        if Path(self.spec["output"]).exists():
            return [path for path in self.inputs if Path(path).exists()]
        return self.inputs


class JobSpecs:
    """Builds the jobs of a plan, with the execution settings of `study`."""

    def __init__(self, plan: Plan, study: Study) -> None:
        self._plan, self._study = plan, study
        self._runs = {run.spec.name: run for run in plan.runs}
        corpora = [table.corpus for table in plan.tables.values() if table.corpus]
        # The remote files, keyed by their file names in the download cache.
        self.downloads = {
            self._get_source_path(file, corpus).name: (file, corpus)
            for corpus in corpora
            for file in corpus.files
            if not file.path
        }

    def _get_source_path(self, file: CorpusFile, corpus: Corpus) -> Path:
        return get_source_path(file, corpus, self._study.cache)

    def get_run(self, train_set: str, run: str) -> Run:
        """Return the run named `train_set/run`, or raise `StudyError` if it is not in the plan."""
        if f"{train_set}/{run}" not in self._runs:
            raise StudyError(
                f"The study has no run {train_set}/{run}. Check whether the study file has changed."
            )
        return self._runs[f"{train_set}/{run}"]

    def build_download_job(self, name: str) -> Job[DownloadSpec]:
        """Return the job that downloads the file called `name` in the download cache."""
        file, corpus = self.downloads[name]
        spec: DownloadSpec = {
            "file": file.model_dump(exclude={"constants", "rows_per_group"}, exclude_none=True),
            "labels": corpus.labels,
            "task": corpus.task.to_json(),
            "mirror": self._study.mirror,
            "offline": self._study.offline,
            "output": str(self._get_source_path(file, corpus)),
        }
        return Job([], spec)

    def build_fetch_model_job(self, digest: str | None = None) -> Job[FetchModelSpec]:
        """Return the job that fetches the model whose directory is `digest`, or the first model."""
        model = next(model for model in self._plan.models if digest in (None, model.directory.name))
        spec: FetchModelSpec = {
            "model": model.location,
            "sha256": model.sha256,
            "trust_remote_code": self._study.trust_remote_code,
            "allow_pickle": self._study.allow_pickle,
            "output": str(model.directory),
        }
        return Job([], spec)

    def build_table_spec(self, table: Table) -> TableSpec:
        """Return the spec of the job that builds `table`, using the study's download cache."""
        return self._plan.build_table_spec(table, self._study.cache)

    def build_table_job(self, digest: str) -> Job[TableSpec]:
        """Return the job that builds the table that has this `digest`."""
        table = self._plan.tables[digest]
        spec = self.build_table_spec(table)
        # Local files are not DAG inputs: the table's digest covers their content, and their paths
        # may contain any character.
        files = zip(table.corpus.files if table.corpus else [], spec["files"], strict=True)
        return Job([path for file, path in files if not file.path] + spec["inputs"], spec)

    def build_tokenize_job(self, digest: str) -> Job[TokenizeSpec]:
        """Return the job that writes the token file that has this `digest`."""
        spec = self._plan.tokenizations[digest]
        return Job([spec[key] for key in ("table", "model") if key in spec], spec)

    def build_run_job_spec(
        self, run: Run, threads: int, gpus: int, jobs_per_gpu: int = 1
    ) -> RunJobSpec:
        """Return the spec of a run's `finetune` and `evaluate` jobs, which write to the store.

        `threads` and `gpus` are the numbers of CPU threads and GPUs allocated to the job, and
        `jobs_per_gpu` is the resolved setting.
        """
        execution, model = self.build_execution_settings(threads, gpus), self._plan.get_model(run)
        if not model.kind.uses_gpu(model.entry):
            execution["device"] = "cpu"
        execution["jobs_per_gpu"] = jobs_per_gpu
        return {
            "run": run.spec.to_json(),
            "execution": execution,
            "keep": self._study.keep,
            "retrain": self._study.retrain,
        }

    def build_execution_settings(self, threads: int, gpus: int) -> Json:
        """Return a serialized `Execution` with `jobs_per_gpu: 1`, and `device: auto` resolved.

        The GPU count `gpus` must be 0 only for a job that is meant to run on the CPU.
        """
        settings = self._study.model_dump(include=set(Execution.get_stored_fields()))
        auto_device = "cuda" if gpus else "cpu"
        device = auto_device if self._study.device == "auto" else self._study.device
        return {**settings, "device": device, "threads": threads, "jobs_per_gpu": 1}
