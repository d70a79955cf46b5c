"""Complete a validated study with its derived arms, contrasts and primary endpoint."""

from cnli_study.base.errors import StudyError
from cnli_study.config.arm import POOL_KEYS, Arm, Placebo, RelativeSize
from cnli_study.config.references import KeyDescriber, check_defined, check_references
from cnli_study.config.schema import Contrast, Endpoint, Experiment, Study
from cnli_study.config.shorthand import load_catalogue
from cnli_study.domain.placebos import PLACEBO_KINDS

_POOL_DEFAULTS = {key: Arm.model_fields[key].default for key in POOL_KEYS}


def _expand_control_pool(arm: Arm) -> list[Arm]:
    """Return the arm, plus a size-matched control and an originals arm if it has `control_pool`."""
    if arm.control_pool is None:
        return [arm]
    treatment_arm = arm.model_copy(update={"control_pool": None, **_POOL_DEFAULTS})
    control_arm = Arm(
        name=f"{arm.name}_control",
        title=arm.title and f"{arm.title} control",
        pool=arm.control_pool,
        size=arm.name,
        **{
            key: getattr(arm, key) for key in (*POOL_KEYS, "base", "holdout", "input", "steps_like")
        },
    )
    size_overrides = {"size": None, "fraction": 1.0, "seeds_like": arm.name} if arm.size else {}
    overrides: dict[str, object] = {
        "name": f"{arm.name}_seed",
        "title": arm.title and f"{arm.title} seeds",
        "subset": "seeds",
        **size_overrides,
    }
    overrides |= {"edits": {}, "placebos": []}
    originals_arm = treatment_arm.model_copy(
        update=overrides | {"steps_like": arm.steps_like or arm.name}
    )
    return [treatment_arm, control_arm, originals_arm]


def _build_placebo_arms(arm: Arm) -> list[Arm]:
    shared_overrides = {"placebos": [], "draws": "per_trial"}
    return [
        arm.model_copy(
            update={
                "name": f"{arm.name}_{kind}",
                "title": f"{arm.title or arm.name} with {PLACEBO_KINDS[kind].title}",
                "placebo": Placebo(kind=kind, of=arm.name),
                **shared_overrides,
            }
        )
        for kind in dict.fromkeys(arm.placebos)
    ]


def _is_custom_arm(arm: Arm) -> bool:
    """Return whether the arm has a `control_pool`, or a corpus that is not built in."""
    return bool(arm.control_pool) or any(
        corpus.edition or corpus.synthetic for corpus in arm.corpora
    )


def apply_paired_defaults(study: Study, default_keys: set[str]) -> None:
    """Switch a study that has a custom arm to the paired design, in place.

    The defaults in config.yaml reproduce the paper and are meant only for the paper's arms. The
    paired design uses the mean estimator, `in_domain` selection and one subsample per trial.

    Args:
        study: The validated study. Values that the user set explicitly are kept.
        default_keys: The top-level keys that only config.yaml sets.
    """
    if not any(map(_is_custom_arm, study.arms)):
        return
    if "estimator" in default_keys:
        study.estimator = "mean"
    if "selection" in default_keys:
        study.selection = ["in_domain"]
    for arm in study.arms:
        if (arm.pool or arm.control_pool) and "draws" not in arm.model_fields_set:
            arm.draws = "per_trial"
        # A subset of an arm would otherwise also train for fewer steps, and could score lower for
        # that reason alone.
        if not arm.steps_like and (full_arm := next(filter(arm.is_subset_of, study.arms), None)):
            arm.steps_like = None if full_arm.steps_like == arm.name else full_arm.name


def _build_sweep_arms(study: Study) -> list[Arm]:
    """Return the sweep's arm and baseline at each fraction, except those already in the study."""
    if study.sweep is None:
        return []
    arms_by_name = {arm.name: arm for arm in study.arms}
    sweep_arms = []
    for fraction in study.sweep.fractions:
        for full_arm in (arms_by_name[study.sweep.arm], arms_by_name[study.sweep.baseline]):
            name_overrides = {
                "name": study.sweep.get_arm_name(full_arm.name, fraction),
                "title": None,
            }
            if full_arm.pool and full_arm.name == study.sweep.baseline:
                reference = study.sweep.get_arm_name(study.sweep.arm, fraction)
                factor = full_arm.relative_size.times if full_arm.relative_size else 1
                size_overrides: dict[str, object] = {
                    "size": reference if factor == 1 else RelativeSize(arm=reference, times=factor)
                }
            else:
                size_overrides = {"fraction": fraction * full_arm.fraction}
            sweep_arms.append(full_arm.model_copy(update={**name_overrides, **size_overrides}))
    # A resolved study already lists its sweep arms.
    return [arm for arm in sweep_arms if arm not in study.arms]


def _reconcile_inherited_settings(study: Study, inherited_keys: set[str]) -> None:
    """Drop inherited settings that refer to other arms or suites, and add default contrasts."""
    real_arm_names = [arm.name for arm in study.arms if not arm.placebo]
    arm_names = {arm.name for arm in study.arms}
    suite_names = {suite.name for suite in study.suites}
    if "average" in inherited_keys and not {*study.average} <= suite_names:
        study.average = []
    if "contrasts" in inherited_keys:
        compared_names = {name for pair in study.contrasts for name in (pair.arm, pair.baseline)}
        applicable = [pair for pair in study.contrasts if {pair.arm, pair.baseline} <= arm_names]
        study.contrasts = applicable if {*real_arm_names} <= compared_names else []
    if not study.contrasts:
        study.contrasts = [
            Contrast(arm=real_arm_names[0], baseline=baseline) for baseline in real_arm_names[1:]
        ]
    placebo_pairs = ((arm.placebo.of, arm.name) for arm in study.arms if arm.placebo)
    study.contrasts += [Contrast(arm=arm, baseline=placebo) for arm, placebo in placebo_pairs]
    if "primary" in inherited_keys and study.primary:
        primary_pair = Contrast(arm=study.primary.arm, baseline=study.primary.baseline)
        if study.contrasts[:1] != [primary_pair] or study.primary.suite not in study.suite_names:
            study.primary = None
    if "claims" in inherited_keys:
        built_in_corpora = load_catalogue()["corpora"]
        built_in_arms = {
            arm.name
            for arm in study.arms
            if all(corpus.name in built_in_corpora for corpus in arm.corpora)
        }
        claims = [claim for claim in study.claims if claim.arms <= built_in_arms]
        study.claims = claims if any(claim.arms for claim in claims) else []
    if "select_on" in inherited_keys:
        study.select_on = [name for name in study.select_on if name in suite_names]


def complete_study(study: Study, inherited_keys: set[str], describe_key: KeyDescriber) -> None:
    """Add the control, placebo and sweep arms and the implied contrasts to `study`, in place.

    Args:
        study: The validated study.
        inherited_keys: The top-level keys that an earlier layer set than `arms` or `suites`.
            Their values are dropped if they do not apply to the study's arms and suites.
        describe_key: Formats a top-level key and its origin for an error message.

    Raises:
        StudyError: If the settings are inconsistent, for example if they name an undefined arm.
    """
    study.arms = [expanded for arm in study.arms for expanded in _expand_control_pool(arm)]
    placebo_arms = [placebo for arm in study.arms for placebo in _build_placebo_arms(arm)]
    study.arms = [arm.model_copy(update={"placebos": []}) for arm in study.arms] + placebo_arms
    arm_names = [arm.name for arm in study.arms]
    if (
        study.sweep
        and "sweep" in inherited_keys
        and not {study.sweep.arm, study.sweep.baseline} <= {*arm_names}
    ):
        study.sweep = None
    if study.sweep:
        check_defined(
            [study.sweep.arm, study.sweep.baseline], arm_names, "arm", describe_key("sweep")
        )
    _reconcile_inherited_settings(study, inherited_keys)
    study.arms += _build_sweep_arms(study)
    complete_contrasts(study, describe_key)


def complete_contrasts(study: Experiment, describe_key: KeyDescriber) -> None:
    """Default the primary endpoint, and add the contrasts that it and the claims need, in place.

    With `looks`, also set `trials` to the trial count of the last interim analysis.

    Raises:
        StudyError: If `check_references` fails, or if the design does not support `looks`.
    """
    check_references(study, describe_key)
    study.average = [suite.name for suite in study.suites if suite.name in study.average]
    overall_suites = [suite.name for suite in study.suites if suite.overall]
    if study.primary is None and study.contrasts and overall_suites:
        study.primary = Endpoint(**study.contrasts[0].model_dump(), suite=overall_suites[0])
    required = [pair for claim in study.claims for pair in claim.contrasts]
    if study.primary:
        required.insert(0, Contrast(arm=study.primary.arm, baseline=study.primary.baseline))
    pairs = dict.fromkeys((pair.arm, pair.baseline) for pair in [*study.contrasts, *required])
    study.contrasts = [Contrast(arm=arm, baseline=baseline) for arm, baseline in pairs]
    if study.looks:
        if study.search == "grid" or not study.primary:
            actual = "`search: grid`" if study.search == "grid" else "no primary contrast"
            raise StudyError(
                f"{describe_key('looks')}: interim analyses require `search: random` and a "
                f"primary contrast; got {actual}."
            )
        study.trials = study.looks[-1]
