"""The rules for runs that format 1 scored or selected on the legacy text of the stress tests.

Those runs cannot be converted, because their weights may be gone. They are identified by a digest
of ids and labels, which both texts share. The store applies these rules at every lookup, so this
module imports nothing from the layers above `domain`.
"""

from cnli_study.domain.record import ValidationSet

# The kind of digest that covers only these columns of a token file.
LEGACY_DIGEST_KIND, LEGACY_DIGEST_COLUMNS = "outline", ("label", "id")


def get_validation_digest_kind(validation: ValidationSet) -> str:
    """Return the kind of digest that `validation.row_digest` is."""
    return LEGACY_DIGEST_KIND if validation.has_legacy_text else "rows"


def list_prediction_digest_kinds(*, is_primary_selection: bool, has_weights: bool) -> list[str]:
    """Return the kinds of digest that may name a rule's prediction file, in order of preference.

    The primary selection prefers the current text, and requires it if the weights still exist.
    Other rules prefer the legacy text: a run has current-text predictions for them only if their
    step happens to equal the primary selection's, and using those would mix texts across runs.
    """
    if not is_primary_selection:
        return [LEGACY_DIGEST_KIND, "examples"]
    return ["examples"] if has_weights else ["examples", LEGACY_DIGEST_KIND]
