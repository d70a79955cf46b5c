"""Warnings to print before a study starts, about the GPU driver, disk space and CPU time."""

import shutil

from cnli_study.base import machine
from cnli_study.base.formatting import format_duration
from cnli_study.base.gpus import is_driver_failing
from cnli_study.domain.tasks import NLI
from cnli_study.plan.plan import Run
from cnli_study.plan.resources import ResourceEstimator

_TOKENS_PER_ROW = 28
_CPU_FLOPS_PER_CORE = 60e9
_MAX_CPU_HOURS = 48
_SMALLER_STUDY_HINT = (
    "Run `snakemake --cores 8 --configfile studies/small.yaml` (or `cnli-study run small`) instead."
)
_SMALLER_SETTINGS_HINT = (
    "The same data trains much faster with a small model and a short schedule: `--config "
    "model=cross-encoder/ms-marco-MiniLM-L6-v2 epochs=3 learning_rates=1e-4 trials=8`."
)


def collect_startup_warnings(
    estimator: ResourceEstimator,
    *,
    is_local: bool,
    pending_runs: list[Run],
    seconds: float | None = None,
) -> list[str]:
    """Return warnings about a broken GPU driver, disk space and CPU time.

    Args:
        estimator: The resource estimator for the study.
        is_local: Whether jobs run on this machine, as opposed to a cluster.
        pending_runs: The runs that are still to be trained.
        seconds: Their duration from measured speed, or None to estimate it from a FLOP count.
    """
    study_directory = estimator.plan.study_directory.absolute()
    existing_path = next(
        path for path in (study_directory, *study_directory.parents) if path.exists()
    )
    required_bytes, free_bytes = (
        estimator.estimate_disk_bytes(pending_runs),
        shutil.disk_usage(existing_path).free,
    )
    study, warnings = estimator.study, []
    if (
        pending_runs
        and is_local
        and study.device == "auto"
        and not estimator.gpu_count
        and is_driver_failing()
    ):
        warnings.append(
            "nvidia-smi fails and torch detects no GPU, so training will use the CPU. If this "
            "machine has a GPU, repair its driver first."
        )
    if required_bytes > free_bytes:
        warnings.append(
            f"This study may need {required_bytes / 1e9:.0f} GB of disk space, and "
            f"{free_bytes / 1e9:.0f} GB is free. `--config keep=none` deletes each run's weights "
            "once it is evaluated."
        )
    # Training takes about 6 floating-point operations per parameter and token.
    flops = (
        6
        * _TOKENS_PER_ROW
        * sum(
            estimator.estimate_parameter_count(run) * estimator.estimate_trained_rows(run)
            for run in pending_runs
        )
    )
    seconds = seconds or flops / (_CPU_FLOPS_PER_CORE * machine.count_cores())
    if is_local and not estimator.gpu_count and seconds > _MAX_CPU_HOURS * 3600:
        is_custom = any(corpus.edition for corpus in study.corpora) or study.task != NLI
        warnings.append(
            f"No GPU is in use, and these {len(pending_runs)} runs would take about "
            f"{format_duration(seconds)} on "
            f"this CPU. {_SMALLER_SETTINGS_HINT if is_custom else _SMALLER_STUDY_HINT}"
        )
    return warnings
