"""Time `cnli-study audit` on generated files of up to the size of SNLI's training set."""

import csv
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path

from benchmarks.common import measure_command, save_results
from cnli_study.domain.tasks import NLI

_VOCABULARY = [f"w{index}" for index in range(30_000)]
_ZIPF_CUMULATIVE_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(_VOCABULARY) + 1)))
# The row counts at which each file is measured. The last two files have 160,000 edits.
_ROW_COUNTS_BY_FILE = {
    "plain.jsonl": (55_000, 550_000),
    "with_edits.tsv": (55_000, 550_000),
    "own_hypotheses.tsv": (240_000,),
    "three_hypotheses.tsv": (240_000,),
}


def _generate_rows(row_count: int) -> Iterator[dict[str, str]]:
    """Yield rows like SNLI's: three hypotheses of about 8 words for each premise of about 14."""
    rng = random.Random(0)

    def generate_sentence(mean_word_count: int) -> str:
        word_count = mean_word_count + rng.randint(-4, 4)
        words = rng.choices(_VOCABULARY, cum_weights=_ZIPF_CUMULATIVE_WEIGHTS, k=word_count)
        return " ".join(words) + "."

    for index in range(row_count):
        if index % 3 == 0:
            premise = generate_sentence(14)
        role = "edit" if index % 3 else "seed"
        yield {
            "sentence1": premise,
            "sentence2": generate_sentence(8),
            "gold_label": NLI.labels[index % 3],
            "role": role,
        }


def _generate_template_rows(edit_count: int, hypothesis_count: int) -> Iterator[dict[str, str]]:
    """Yield original examples, each followed by two edits that replace one word of its premise.

    The rows share `hypothesis_count` distinct hypotheses.
    """
    rng = random.Random(0)
    originals = islice(_generate_rows(3 * edit_count), 0, 3 * edit_count // 2, 3)
    for index, original in enumerate(originals):
        original["sentence2"] = f"This text is about topic {index % hypothesis_count}."
        yield original
        for label in NLI.labels[1:]:
            words = original["sentence1"].split()
            words[rng.randrange(len(words))] = rng.choice(_VOCABULARY)
            yield {**original, "sentence1": " ".join(words), "gold_label": label, "role": "edit"}


def _write_corpus(path: Path, row_count: int) -> None:
    """Write `row_count` generated rows. The file name selects their format and structure."""
    with path.open("w", newline="") as file:
        if path.suffix == ".tsv":
            writer = csv.DictWriter(file, list(next(_generate_rows(1))), delimiter="\t")
            writer.writeheader()
            hypothesis_count = {"three_hypotheses": 3, "own_hypotheses": row_count}.get(path.stem)
            writer.writerows(
                _generate_template_rows(row_count * 2 // 3, hypothesis_count)
                if hypothesis_count
                else _generate_rows(row_count)
            )
            return
        for row in _generate_rows(row_count):
            del row["role"]
            # SNLI's parses make up most of its 0.5 GB.
            parses = {f"{key}_parse": row[key] * 7 for key in ("sentence1", "sentence2")}
            file.write(json.dumps(row | parses) + "\n")


def main() -> None:
    """Measure the time and peak memory for each file, and save them as reading.json."""
    results = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, row_counts in _ROW_COUNTS_BY_FILE.items():
            for row_count in row_counts:
                path = Path(temporary_directory, name)
                _write_corpus(path, row_count)
                command = [sys.executable, "-m", "cnli_study", "audit", str(path), "--json"]
                measurement = {
                    "mb": round(path.stat().st_size / 1e6),
                    **measure_command(command, Path()),
                }
                results[f"{name}, {row_count:,} rows"] = measurement
                print(name, row_count, measurement, flush=True)
    save_results("reading", results)


if __name__ == "__main__":
    main()
