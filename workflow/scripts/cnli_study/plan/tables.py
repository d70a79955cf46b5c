"""Declare each table of a study as an operation on other tables, without reading any data.

The digest of a declaration is the name of the table's file. It covers the operation's name and its
argument keys, so changing either renames stored files.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json, compute_digest
from cnli_study.config.arm import Arm, Placebo
from cnli_study.config.corpus import Corpus, CorpusFile
from cnli_study.config.schema import Experiment, Suite
from cnli_study.config.trials import generate_trials
from cnli_study.data.sources import get_file_identity
from cnli_study.domain.tasks import NLI

# Increment this when a code change gives different rows or tokens for the same declaration.
DATA_VERSION = 1

_BYTES_PER_ROW = 150
_DEFAULT_ROW_COUNT = 100_000
# Maps a task's input count to the estimated fractions of a corpus's rows that `subset` keeps: the
# original examples alone, and the original examples with the edits of one input.
_SUBSET_FRACTIONS = {1: (1 / 2, 1), 2: (1 / 5, 3 / 5)}


@dataclass(frozen=True, eq=False)
class Table:
    """The declaration of a table: `operation` applied to `inputs` with keyword `arguments`."""

    operation: str
    arguments: Json
    inputs: tuple["Table", ...] = ()
    title: str = ""
    # Exact for built-in corpora. Otherwise it is only accurate enough to estimate job resources.
    estimated_row_count: int = 0
    # Set only for the operation "read".
    corpus: Corpus | None = field(default=None, repr=False)

    @cached_property
    def digest(self) -> str:
        """The digest of this declaration and of its inputs, which is the table's file stem."""
        settings: object = self.arguments
        if self.operation == "draw" and self.arguments["inputs"] == list(NLI.inputs):
            # Stored bundles refer to NLI subsamples by digests that omit the `inputs` argument.
            settings = {key: value for key, value in self.arguments.items() if key != "inputs"}
        if self.corpus:
            excluded_keys = {"name", "credit", "licence", "files", "seeds", "edition"}
            settings = [
                self.corpus.dump_settings(excluded_keys) | self.corpus.edition,
                [
                    (get_file_identity(file), file.split, file.constants, file.rows_per_group)
                    for file in self.corpus.files
                ],
            ]
        return compute_digest(
            DATA_VERSION, self.operation, settings, [table.digest for table in self.inputs]
        )

    @property
    def has_user_data(self) -> bool:
        """Whether the table derives from any corpus that the user supplied."""
        return bool(self.corpus and self.corpus.edition) or any(
            table.has_user_data for table in self.inputs
        )

    @property
    def without_base(self) -> "Table":
        """The training table before the arm's `base` rows are added, or this table if none are."""
        return self.inputs[0] if self.operation == "with_base" else self

    def derive(
        self, operation: str, row_estimate: float, *other_inputs: "Table", **arguments: object
    ) -> "Table":
        """Return the table that `operation` produces from this table and `other_inputs`.

        `arguments` are passed to the operation by keyword and are part of the digest.
        `row_estimate` is the estimated row count of the result, and is not part of the digest.
        """
        return Table(
            operation, arguments, (self, *other_inputs), self.title, max(1, round(row_estimate))
        )


def _estimate_row_count(file: CorpusFile) -> int:
    if file.rows is None and file.path and Path(file.path).is_file():
        return Path(file.path).stat().st_size // _BYTES_PER_ROW + 1
    return file.rows or _DEFAULT_ROW_COUNT


def build_corpus_table(corpus: Corpus, title: str | None = None) -> Table:
    """Return the table that reads `corpus`. Its only input is the corpus of originals, if any."""
    originals = (build_corpus_table(corpus.seeds),) if corpus.seeds else ()
    row_count = (
        corpus.synthetic.rows if corpus.synthetic else sum(map(_estimate_row_count, corpus.files))
    )
    arguments = corpus.dump_settings({"seeds", "credit", "licence"})
    return Table("read", arguments, originals, title or corpus.title, row_count, corpus)


def _get_order_arguments(arm: Arm, study: Experiment) -> Json:
    """Return the arguments that set the order in which an operation selects groups.

    The order is derived from the text of each group's original example, so that arms with the same
    originals select the same groups. An NLI arm that is not cut to a size uses group numbers
    instead, to match the runs that users have stored.
    """
    is_cut = arm.train and (arm.size or arm.seeds_like)
    return {"by_text": list(study.task.inputs)} if is_cut or study.task != NLI else {}


def _build_excluded_tables(arm: Arm) -> list[Table]:
    """Return the tables in `arm.exclude` and `arm.base`, whose rows are removed from the pool."""
    return sorted(
        map(build_corpus_table, [*arm.exclude, *arm.base]), key=lambda table: table.digest
    )


def _split_corpus(corpus: Corpus, arm: Arm, study: Experiment) -> tuple[Table, Table]:
    """Return the rows of `corpus` that are eligible for training, and the validation table."""
    table, seed = build_corpus_table(corpus, f"arm {arm.name}"), study.data_seed
    inputs = list(study.task.inputs)
    base_tables = [build_corpus_table(base_corpus) for base_corpus in arm.base]
    for unit, limit in {"words": arm.max_words, "characters": arm.max_characters}.items():
        if limit:
            table = table.derive(
                "at_most", table.estimated_row_count, limit=limit, unit=unit, inputs=inputs
            )
    if arm.validation:
        validation = build_corpus_table(arm.validation, table.title)
    else:
        holdout_count = min(table.estimated_row_count * arm.holdout, 1_000)
        arguments = {"share": arm.holdout, "seed": seed, **_get_order_arguments(arm, study)}
        validation = table.derive("hold_out", holdout_count, part="validation", **arguments)
        table = table.derive(
            "hold_out", table.estimated_row_count - holdout_count, part="train", **arguments
        )
        if arm.pool and _build_excluded_tables(arm) and (base_tables or study.task != NLI):
            validation = validation.derive(
                "without", holdout_count, *_build_excluded_tables(arm), inputs=inputs
            )
    if arm.drop:
        table = table.derive(
            "drop", table.estimated_row_count, *base_tables, flaws=sorted(arm.drop), inputs=inputs
        )
    if arm.seeds_like:
        reference = _build_first_train_table(arm.seeds_like, study)
        table = table.derive(
            "with_seeds_of", reference.estimated_row_count, reference, inputs=inputs
        )
    if arm.subset != "all":
        fraction = _SUBSET_FRACTIONS[len(inputs)][arm.subset != "seeds"]
        table = table.derive(
            "training_subset", table.estimated_row_count * fraction, kind=arm.subset
        )
        validation = validation.derive(
            "subset", validation.estimated_row_count * fraction, kind=arm.subset
        )
    if base_tables and arm.train:
        table = table.derive("beside_base", table.estimated_row_count, *base_tables, inputs=inputs)
    if row_count := arm.validation_rows:
        validation = validation.derive(
            "sample_rows", row_count, rows=row_count, across=None, seed=seed
        )
    return table, validation


def _build_first_train_table(arm_name: str, study: Experiment) -> Table:
    arm = next(arm for arm in study.arms if arm.name == arm_name)
    return next(iter(build_arm_tables(arm, study).values()))[0]


def _resolve_size(arm: Arm, study: Experiment) -> tuple[Json, float, list[Table]]:
    """Return the size arguments, the estimated row count, and the table to match, if any."""
    if not arm.relative_size:
        return {"size": arm.size}, int(str(arm.size)), []
    reference = _build_first_train_table(arm.relative_size.arm, study).without_base
    factor = arm.relative_size.times
    arguments: Json = {"size": None} | ({"times": factor} if factor != 1 else {})
    return arguments, reference.estimated_row_count * factor, [reference]


def _build_subsamples(pool: Table, arm: Arm, study: Experiment) -> list[Table]:
    """Return the arm's subsamples, or raise `StudyError` if `pool` is known to be too small."""
    size_arguments, row_estimate, references = _resolve_size(arm, study)
    size = size_arguments["size"]
    if (
        size
        and arm.pool
        and all(file.rows for file in arm.pool.files)
        and size > pool.estimated_row_count
    ):
        raise StudyError(
            f"`arms`: {arm.name} has a `size` of {size:,} rows, but its `pool` {arm.pool.title} "
            f"has only {pool.estimated_row_count:,}. Use a larger `pool` or a smaller `size`."
        )
    inputs = list(study.task.inputs)
    arguments: Json = {
        **size_arguments,
        "unit": arm.unit,
        "seed": study.data_seed,
        "inputs": inputs,
    }
    subsample_count = len(generate_trials(study)) if arm.draws == "per_trial" else arm.draws
    other_inputs = [*references, *_build_excluded_tables(arm)]
    return [
        pool.derive("draw", row_estimate, *other_inputs, **arguments, number=index)
        for index in range(subsample_count)
    ]


def _filter_edits(table: Table, corpus: Corpus, arm: Arm) -> Table:
    """Return `table` with only the edits that satisfy `arm.edits`, and all original examples."""
    if not arm.edits:
        return table
    arguments = {"task": corpus.task.to_json(), "labels": corpus.labels}
    conditions = arm.model_dump(include={"edits"})["edits"]
    return table.derive(
        "with_edits", table.estimated_row_count / 2, conditions=conditions, **arguments
    )


def _apply_size_and_filters(table: Table, corpus: Corpus, arm: Arm, study: Experiment) -> Table:
    """Apply the arm's `size`, `fraction` and `edits` to `table`.

    With `train` and `size`, edits are filtered first, so that `size` counts only those that pass.
    Otherwise they are filtered last, so that a subsample or a fraction has the same original
    examples under any filter.
    """
    seed, is_cut = study.data_seed, bool(arm.train and arm.size)
    if is_cut:
        size_arguments, row_estimate, references = _resolve_size(arm, study)
        arguments = {**size_arguments, "inputs": list(study.task.inputs), "seed": seed}
        table = _filter_edits(table, corpus, arm).derive(
            "cut", row_estimate, *references, **arguments
        )
    if arm.fraction < 1:
        arguments = {"share": arm.fraction, "seed": seed, **_get_order_arguments(arm, study)}
        table = table.derive("fraction", table.estimated_row_count * arm.fraction, **arguments)
    return table if is_cut else _filter_edits(table, corpus, arm)


class _Split(NamedTuple):
    """A training table without the arm's `base` rows, its validation table and its corpus."""

    table: Table
    validation: Table
    corpus: Corpus


def _build_placebo_splits(arm_name: str, placebo: Placebo, study: Experiment) -> dict[str, _Split]:
    """Return one placebo split per trial, derived from the real arm's training sets in rotation."""
    real_splits = _build_splits(next(arm for arm in study.arms if arm.name == placebo.of), study)
    arguments = {"kind": placebo.kind, "inputs": list(study.task.inputs), "seed": study.data_seed}
    return {
        f"{arm_name}-{index}": split._replace(
            table=split.table.derive(
                "placebo",
                split.table.estimated_row_count,
                build_corpus_table(split.corpus),
                **arguments,
                number=index,
            )
        )
        for index, split in zip(range(len(generate_trials(study))), cycle(real_splits.values()))
    }


def _build_splits(arm: Arm, study: Experiment) -> dict[str, _Split]:
    """Map the name of each of the arm's training sets to its split."""
    if arm.placebo:
        return _build_placebo_splits(arm.name, arm.placebo, study)
    splits = {}
    if arm.pool:
        pool, validation = _split_corpus(arm.pool, arm, study)
        for index, table in enumerate(_build_subsamples(pool, arm, study)):
            splits[f"{arm.name}-{index}"] = _Split(table, validation, arm.pool)
    for index, corpus in enumerate(arm.train):
        name = f"{arm.name}-{corpus.name or index}" if len(arm.train) > 1 else arm.name
        if name in splits:
            raise StudyError(
                f"`arms`: the corpora in `train` must have distinct names; {arm.name} lists "
                f"{corpus.name} twice. Remove one."
            )
        splits[name] = _Split(*_split_corpus(corpus, arm, study), corpus)
    return {
        name: split._replace(table=_apply_size_and_filters(split.table, split.corpus, arm, study))
        for name, split in splits.items()
    }


def build_arm_tables(arm: Arm, study: Experiment) -> dict[str, tuple[Table, Table]]:
    """Map the name of each of the arm's training sets to its training and validation tables.

    Raises:
        StudyError: If `train` repeats a corpus, or `size` exceeds a pool of known size.
    """
    base_tables = [build_corpus_table(corpus) for corpus in arm.base]
    base_row_count = sum(table.estimated_row_count for table in base_tables)
    return {
        name: (
            table.derive("with_base", table.estimated_row_count + base_row_count, *base_tables)
            if base_tables
            else table,
            validation,
        )
        for name, (table, validation, _) in _build_splits(arm, study).items()
    }


def build_suite_table(suite: Suite, seed: int) -> Table:
    """Return the table that `suite` is scored on, with its `perturb` and `sample` applied."""
    table = build_corpus_table(suite.data, f"suite {suite.name}")
    if suite.perturb:
        perturb_source = build_corpus_table(suite.perturb)
        row_estimate = table.estimated_row_count + 4 * perturb_source.estimated_row_count
        table = table.derive("rebuild_stress", row_estimate, perturb_source, seed=seed)
    if suite.sample:
        row_estimate = min(table.estimated_row_count, suite.sample * (6 if suite.sample_per else 1))
        # Only the consistency metric needs complete groups. They are not the default, because the
        # groups of a stress test span several categories.
        grouping = {"whole": True} if suite.sample_per and "consistency" in suite.metrics else {}
        arguments = {"rows": suite.sample, "per": suite.sample_per, "seed": seed, **grouping}
        table = table.derive("sample", row_estimate, **arguments)
    return table


def build_selection_table(suite: Suite, study: Experiment) -> Table:
    """Return the `selection_rows` rows of `suite` on which checkpoints are selected.

    These are the first rows, as in the paper's code. A perturbed or sampled suite is not in the
    paper's row order, so it gets a random sample, stratified by its first slice column.
    """
    table, row_count = build_suite_table(suite, study.data_seed), study.selection_rows
    if suite.perturb or suite.sample:
        stratum_column = next(iter(suite.slice_columns), None)
        return table.derive(
            "sample_rows", row_count, rows=row_count, across=stratum_column, seed=study.data_seed
        )
    return table.derive("head", row_count, rows=row_count)
