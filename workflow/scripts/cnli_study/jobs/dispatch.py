"""The entry point of every job: call the function of a Snakemake rule, and log any error."""

import argparse
import atexit
import gc
import logging
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from cnli_study.base.errors import OUT_OF_MEMORY_MESSAGE, StudyError, describe_full_disk
from cnli_study.base.files import Json
from cnli_study.jobs.spec_argument import parse_spec_argument


class _JobFunction(NamedTuple):
    """The function that implements a rule, named by strings so that a job imports only its own."""

    # A module of this package, and a function in it.
    module: str
    function: str
    # The modules of `cnli_study` that the function imports when it is called.
    deferred_imports: tuple[str, ...] = ()


_BUILD_TABLE = _JobFunction("inputs", "build_table", ("data.operations",))
_JOB_FUNCTIONS = {
    "download": _JobFunction("inputs", "download_file", ("data.fetch",)),
    "fetch_model": _JobFunction("inputs", "fetch_model", ("model.preload",)),
    "prepare": _BUILD_TABLE,
    "subsample": _BUILD_TABLE,
    "derive": _BUILD_TABLE,
    "tokenize": _JobFunction("inputs", "tokenize_table", ("data.model_inputs",)),
    "finetune": _JobFunction("runs", "train_run"),
    "evaluate": _JobFunction("runs", "evaluate_run"),
    "stamp": _JobFunction("preflight", "write_stamp"),
    "audit": _JobFunction("preflight", "audit_data", ("auditing.study",)),
    "link": _JobFunction(
        "preflight", "link_runs", ("auditing.truncation", "auditing.design_checks")
    ),
    "ngrams": _JobFunction("results", "write_ngram_tables"),
    "look": _JobFunction("results", "run_interim_analysis", ("analysis.primary",)),
    "aggregate": _JobFunction("results", "aggregate_scores", ("analysis.aggregate",)),
    "contrast": _JobFunction("results", "evaluate_contrasts", ("analysis.contrasts",)),
    "explain": _JobFunction("results", "write_breakdown_tables"),
    "table1": _JobFunction("results", "render_table1"),
    "figures": _JobFunction("results", "render_figures", ("report.figures",)),
    "report": _JobFunction("results", "render_report"),
}
# Most jobs cause these to be imported on first use. The fork server skips any that is missing.
_LAZY_LIBRARY_MODULES = (
    "filelock._core._errors",
    "pandas.io.formats.csvs",
    "pyarrow.pandas_compat",
    "pyarrow.vendored.version",
    "tqdm",
    "zstandard",
)
# The exit status of this process's job, once the job has ended.
_exit_status: int | None = None


def list_job_modules(rule: str, spec: Json) -> list[str]:
    """Return the modules that a job imports, including its learner's, for the fork server."""
    from cnli_study.learners.registry import get_learner_kind

    job = _JOB_FUNCTIONS[rule]
    modules = [*_LAZY_LIBRARY_MODULES, f"cnli_study.jobs.{job.module}"]
    modules += [f"cnli_study.{name}" for name in job.deferred_imports]
    if kind_name := spec["run"]["learner"]["kind"] if "run" in spec else spec.get("kind"):
        modules += get_learner_kind(kind_name).preload_modules
    return modules


def run_job(rule: str, spec: Json, log_path: Path | None = None) -> None:
    """Call the function that implements `rule`, with the items of `spec` as keyword arguments.

    The `finetune` and `evaluate` jobs also receive `log_path`, which their heartbeats report.
    """
    module_name, function_name, _ = _JOB_FUNCTIONS[rule]
    job_function = getattr(import_module(f"cnli_study.jobs.{module_name}"), function_name)
    job_function(**spec, **({"log_path": log_path} if module_name == "runs" else {}))


class _TqdmHandler(logging.Handler):
    """A log handler that writes to stderr without corrupting a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with suppress(OSError):  # A job can outlive the process that reads its stderr.
            tqdm.write(self.format(record), file=sys.stderr)


def _configure_logging(log_path: Path | None) -> logging.Logger:
    """Return the package's logger, set to write to stderr and, if possible, to `log_path`."""
    from tqdm import tqdm

    # The default is a multiprocessing lock, which starts a resource tracker process.
    tqdm.set_lock(threading.RLock())
    # A full disk is reported once, by the failed output write, and not again for each log record.
    logging.raiseExceptions = False
    logger = logging.getLogger("cnli_study")
    logger.setLevel(logging.INFO)
    logger.addHandler(_TqdmHandler())
    if log_path:
        with suppress(OSError):
            log_path.parent.mkdir(parents=True, exist_ok=True)
            file_handler = logging.FileHandler(log_path, encoding="utf-8")
            file_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            logger.addHandler(file_handler)
    return logger


@atexit.register
def _exit_without_teardown() -> None:
    """Exit at once if a job has ended, to skip the interpreter's final garbage collection.

    With frozen objects, as in a forked worker, that collection also makes Triton report leaks.
    This handler is registered before any job's libraries are imported, so it runs after theirs.
    """
    if _exit_status is not None:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(_exit_status)


def _try_job(rule: str, spec: Json, log_path: Path | None) -> bool:
    """Run a job and return whether it succeeded. If it failed, log the cause."""
    logger = _configure_logging(log_path)
    try:
        run_job(rule, spec, log_path)
    except StudyError as error:
        logger.error("Error: %s", error)
    except MemoryError:
        logger.error("Error: %s", OUT_OF_MEMORY_MESSAGE)
    except Exception as error:
        if message := describe_full_disk(str(error)):
            logger.error("Error: %s", message)
        else:
            logger.exception("The %s job failed unexpectedly.", rule)
    else:
        return True
    return False


def main() -> int:
    """Run the job that the command line specifies, and return the process's exit status."""
    global _exit_status
    parser = argparse.ArgumentParser(description="Run one job of a cnli-study workflow.")
    parser.add_argument("rule", choices=_JOB_FUNCTIONS)
    parser.add_argument("spec", help="JSON, or @PATH of a JSON file")
    parser.add_argument("--log", type=Path)
    arguments = parser.parse_args()
    try:
        spec = parse_spec_argument(arguments.spec)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read `spec`: {error}")
    # Snakemake limits OpenMP to the job's threads, but the tokenizer has a separate thread pool.
    os.environ.setdefault("RAYON_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
    # torch and transformers create millions of objects that live until exit. Garbage collection
    # during their import, and again at exit, would take a third of a short job's time.
    gc.set_threshold(1_000_000)
    _exit_status = 0 if _try_job(arguments.rule, spec, arguments.log) else 1
    return _exit_status
