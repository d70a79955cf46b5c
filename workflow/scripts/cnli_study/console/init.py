"""The `cnli-study init` command: write a runnable study file and synthetic sample data."""

from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import write_text
from cnli_study.config.corpus import SyntheticSpec
from cnli_study.data.synthetic import generate_synthetic_table

_STUDY_TEMPLATE = """\
# Does the augmented data outperform the same amount of ordinary data?
# Paths are relative to this file.
# The three sample files are synthetic. Replace them with your own, and rename the arm and suite.
# Keys that are not set here default to the paper's values, except that the design is paired.
format_version: 1
study: my_study            # results are written to results/my_study/
# A Hub id or a directory. This model is small, and its model card lists no NLI data.
model: cross-encoder/ms-marco-MiniLM-L6-v2@233902d25c440f23af6f7d6e94d2946bac0bee0a

arms:
  - name: synthetic_augmented
    # TSV, CSV, JSON Lines, JSON, Parquet or xlsx, with premise, hypothesis and label. Mark the
    # original examples with a role column, or write {path: FILE, seeds: FILE}. For other column
    # names, add columns: {premise: NAME, ...}. 10% of the groups are held out for validation,
    # unless you set the key validation.
    train: synthetic_augmented.tsv
    # Adds two arms: a size-matched subsample of this pool for each trial, and the original
    # examples only.
    control_pool: synthetic_pool.tsv

# The first is the primary suite. Built in: mnli, stress_rebuilt, glue_diagnostic, hans, cnli_test.
suites:
  - {name: synthetic_test, data: synthetic_test.tsv}

trials: 4                  # choose this in advance, using `cnli-study plan`
epochs: 3
learning_rates: [2e-4]     # for a base-sized model, try [1e-5, 2e-5, 3e-5]
batch_sizes: [16]
margin: 0.01               # smaller differences are negligible; set this before the first run
"""
_SAMPLE_FILES = {
    "synthetic_augmented.tsv": SyntheticSpec(kind="augmented", rows=400, seed=0),
    "synthetic_pool.tsv": SyntheticSpec(kind="plain", rows=3000, seed=1),
    "synthetic_test.tsv": SyntheticSpec(kind="plain", rows=300, seed=2, shortcut=0.33),
}


def write_sample_study(output_directory: Path) -> Path:
    """Write `study.yaml` and its sample data, and return the path of `study.yaml`.

    Raises:
        StudyError: One of the files exists. Nothing is written in that case.
    """
    study_file = output_directory / "study.yaml"
    for path in (study_file, *(output_directory / name for name in _SAMPLE_FILES)):
        if path.exists():
            raise StudyError(
                f"{path} already exists, so nothing was written. Choose another directory."
            )
    for name, settings in _SAMPLE_FILES.items():
        write_text(
            output_directory / name,
            generate_synthetic_table(settings).to_csv(sep="\t", index=False),
        )
    write_text(study_file, _STUDY_TEMPLATE)
    return study_file
