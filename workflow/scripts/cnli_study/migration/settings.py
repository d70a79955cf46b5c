"""Upgrade the settings of format 1, and resolve the file names that were derived from them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cnli_study.base.files import Json, compute_digest
from cnli_study.config.schema import Experiment
from cnli_study.domain.runs import Recipe, RunSpec
from cnli_study.domain.tasks import NLI
from cnli_study.plan.plan import Plan
from cnli_study.store.digests import DigestCache

# Format 1 hashed these settings into a run's identity even when they had their default values.
_ALWAYS_HASHED_KEYS = (
    "epochs", "warmup", "weight_decay", "clip_norm", "validate_every", "patience", "precision",
)  # fmt: skip


def _map_corpora(
    settings: Any, transform: Callable[[Json, str], Json], parent_key: str = ""
) -> Any:
    """Return a copy of `settings` with each corpus replaced by `transform(corpus, parent_key)`."""
    if parent_key == "models":  # An entry may have `files` too, but contains no corpus.
        return settings
    if isinstance(settings, list):
        return [_map_corpora(item, transform, parent_key) for item in settings]
    if not isinstance(settings, dict):
        return settings
    mapped = {key: _map_corpora(value, transform, key) for key, value in settings.items()}
    return transform(mapped, parent_key) if mapped.keys() & {"files", "synthetic"} else mapped


def upgrade_settings(settings: Json, *, is_text_corrected: bool) -> Experiment:
    """Return current settings that give the study's files the same names as format 1's `settings`.

    `is_text_corrected` is false if the study's perturbed suites have the legacy stress text.
    """

    def upgrade_corpus(corpus: Json, parent_key: str) -> Json:
        edition = {"edition": {"reread": True}} if corpus.pop("reread", False) else {}
        text_setting = {"verbatim": is_text_corrected} if parent_key == "perturb" else {}
        return corpus | edition | text_setting

    return Experiment.model_validate(_map_corpora(settings, upgrade_corpus))


def get_legacy_recipe_identity(recipe: Recipe) -> Json:
    """Return `recipe.identity` as format 1 hashed it, which is without the NLI labels."""
    return {
        key: value
        for key, value in recipe.identity.items()
        if (key, value) != ("labels", NLI.labels)
    }


def compute_legacy_identity(recipe: Recipe, run: RunSpec) -> str:
    """Return the digest that identified a run in format 1, from `recipe` and `run`'s file names."""
    settings = get_legacy_recipe_identity(recipe) | {
        key: recipe.to_json()[key] for key in _ALWAYS_HASHED_KEYS
    }
    file_stems = Path(run.train).stem, Path(run.step_count_table).stem
    return compute_digest(settings.pop("version", 1), settings, *file_stems)


@dataclass
class LegacyNameResolver:
    """A resolver of the file names in format 1's records, for the studies given to `add_study`."""

    digest_cache: DigestCache
    # The planned runs, once for each way in which a release may have named their files.
    run_specs: list[RunSpec] = field(default_factory=list)
    # The token files of the rebuilt stress tests that have the legacy stress text.
    legacy_text_paths: set[str] = field(default_factory=set)
    # The current path of each file, by its legacy or current path.
    _current_paths: dict[str, str] = field(default_factory=dict)

    def add_study(self, study: Experiment) -> None:
        """Register the study's files under their current names and their two legacy names.

        The legacy names are those with the corrected stress text and with the legacy stress text.
        """
        current_plan = Plan(study, self.digest_cache.study_directory)
        # None leaves the settings unchanged, which gives the current names.
        for is_corrected in (None, True, False):

            def downgrade_corpus(
                corpus: Json, parent_key: str, is_corrected: bool | None = is_corrected
            ) -> Json:
                text_setting = {"verbatim": is_corrected} if parent_key == "perturb" else {}
                return corpus if is_corrected is None else corpus | {"edition": {}} | text_setting

            variant = Experiment.model_validate(
                _map_corpora(study.dump_settings(), downgrade_corpus)
            )
            variant_plan = Plan(variant, current_plan.study_directory)
            legacy_text_suites = [
                suite.name
                for suite in variant.suites
                if suite.perturb and not suite.perturb.verbatim
            ]
            for variant_run, current_run in zip(variant_plan.runs, current_plan.runs, strict=True):
                spec = variant_run.spec
                self.run_specs.append(spec)
                self._current_paths |= dict(zip(spec.inputs, current_run.spec.inputs, strict=True))
                validation_files = [
                    spec.rules.get(f"on_suite-{suite}") for suite in legacy_text_suites
                ]
                self.legacy_text_paths |= {
                    *filter(None, validation_files),
                    *(spec.suites[suite] for suite in legacy_text_suites),
                }

    def get_token_path(self, token_name: str) -> str:
        """Return the path of the study's token file whose stem is `token_name`."""
        return str(self.digest_cache.study_directory / "data" / "tokens" / f"{token_name}.parquet")

    def get_digest(self, kind: str, path: str) -> str | None:
        """Return the digest of this `kind` for a legacy `path`, or None if it is not available.

        A deleted file is assumed to have had the content of its current equivalent. For a file
        with the legacy stress text, that holds only for the `outline` digest.
        """
        has_equivalent = path in self._current_paths and (
            kind == "outline" or path not in self.legacy_text_paths
        )
        value = self.digest_cache.get_digest(kind, path)
        return value or (
            self.digest_cache.get_digest(kind, self._current_paths[path])
            if has_equivalent
            else None
        )

    def is_planned(self, path: str) -> bool:
        """Return whether `path` is a legacy or current name of an input of an added study."""
        return path in self._current_paths
