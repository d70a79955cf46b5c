"""Build paper/references.bib from the packaged BibTeX entries that the methods text cites."""

import re
from collections.abc import Iterable
from pathlib import Path

from cnli_study.base.package import __version__

_SOFTWARE_ENTRY = f"""@misc{{cnlistudy,
  author = {{{{The cnli-study contributors}}}},
  title = {{cnli-study}},
  note = {{Software, version {__version__}}}
}}"""


def _is_cited(entry: str, text: str) -> bool:
    """Return whether `text` cites the BibTeX `entry`, as `Naik et al. (2018)` or with all authors.

    The year is required, so that another author with the same surname does not match.
    """
    fields = dict(re.findall(r"(\w+) = \{(.*)\},?\n", entry))
    first_author, *coauthors = (name.partition(",")[0] for name in fields["author"].split(" and "))
    all_authors = ", ".join([first_author, *coauthors[:-1]]) + f" and {coauthors[-1]}"
    return any(
        f"{authors} {year}" in text
        for authors in (all_authors, f"{first_author} et al.")
        for year in (fields["year"], f"({fields['year']})")
    )


def build_bibliography(methods_text: str, corpus_credits: Iterable[str] = ()) -> str:
    """Return BibTeX entries for this program and for the works that `methods_text` cites.

    Each of `corpus_credits` that has no packaged entry becomes a comment, for the author to add.
    """
    entries = Path(__file__).with_suffix(".bib").read_text(encoding="utf-8").strip().split("\n\n")
    # BibTeX would parse an @ in a comment as the start of an entry.
    missing_entry_comments = [
        "% No entry for: " + " ".join(credit.replace("@", " at ").split())
        for credit in dict.fromkeys(corpus_credits)
        if not any(_is_cited(entry, credit) for entry in entries)
    ]
    cited_entries = (entry for entry in entries if _is_cited(entry, methods_text))
    return "\n\n".join([_SOFTWARE_ENTRY, *cited_entries, *missing_entry_comments]) + "\n"
