"""Remove corpus text from the `words` table, for a report or bundle that must not quote it."""

import pandas as pd

from cnli_study.analysis.lexical import ANY_NEGATION
from cnli_study.analysis.result_tables import load_table
from cnli_study.analysis.study_results import StudyResults


def drop_corpus_words(words: pd.DataFrame) -> pd.DataFrame:
    """Return only the rows of the pseudo-word `ANY_NEGATION`."""
    return words[words["word"] == ANY_NEGATION]


def load_quotable_words(results: StudyResults) -> pd.DataFrame:
    """Return the rows of the `words` table that the study's `quote_examples` allows on the page."""
    words = load_table(results, "words")
    return words if results.study.quote_examples else drop_corpus_words(words)
