"""Time `cnli-study compare` on generated lm-evaluation-harness logs of the size of MMLU."""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import measure_command, save_results
from cnli_study.base.files import Json

_TIMESTAMP = "2026-01-01T00-00-00.000000"
_CHOICES = [f"The choice with the letter {letter}, in about ten words." for letter in "ABCD"]


def _build_record(task: str, doc_id: int, fewshot_count: int) -> Json:
    """Return a line of a samples file without its score. A question has about 450 characters."""
    question = f"Question {doc_id} of {task}: {'some more words ' * 15}?"
    prompt = "\n".join([question, *_CHOICES, "Answer:"]) * (fewshot_count + 1)
    digest = hashlib.sha256(question.encode()).hexdigest()
    return {
        "doc_id": doc_id,
        "doc": {"question": question, "subject": task, "choices": _CHOICES, "answer": doc_id % 4},
        "target": str(doc_id % 4),
        "arguments": {
            f"gen_args_{index}": {"arg_0": prompt, "arg_1": f" {letter}"}
            for index, letter in enumerate("ABCD")
        },
        "resps": [[["-1.3862943611198906", "False"]]] * 4,
        "filtered_resps": [["-1.3862943611198906", "False"]] * 4,
        "filter": "none",
        "metrics": ["acc"],
        **dict.fromkeys(["doc_hash", "prompt_hash", "target_hash"], digest),
    }


def write_group_logs(
    root: Path, item_count: int, task_count: int, run_count: int, fewshot_count: int = 0
) -> dict[str, float]:
    """Write the logs of the group `exam`, with four subgroups, to `root/ARM/RUN/`.

    Returns:
        The mean accuracy of each of the arms `mine` and `control`.
    """
    rng = np.random.default_rng(0)
    tasks = [f"exam_task{index}" for index in range(task_count)]
    sizes = dict(zip(tasks, map(len, np.array_split(range(item_count), task_count)), strict=True))
    groups = {f"exam_part{index}": tasks[index::4] for index in range(4)}
    # Each line lacks its closing brace, so that a run can append its score.
    line_prefixes = {
        task: [json.dumps(_build_record(task, index, fewshot_count))[:-1] for index in range(size)]
        for task, size in sizes.items()
    }
    means = dict.fromkeys(["mine", "control"], 0.0)
    for arm, accuracy in {"mine": 0.62, "control": 0.6}.items():
        for run in range(run_count):
            (directory := root / arm / f"seed{run}").mkdir(parents=True)
            scores = {task: (rng.random(size) < accuracy) * 1.0 for task, size in sizes.items()}
            for task, prefixes in line_prefixes.items():
                lines = map('{}, "acc": {}}}\n'.format, prefixes, scores[task])
                (directory / f"samples_{task}_{_TIMESTAMP}.jsonl").write_text("".join(lines))
            members = {task: [task] for task in tasks} | groups | {"exam": tasks}
            results = {
                name: {"acc,none": np.concatenate([scores[task] for task in names]).mean()}
                for name, names in members.items()
            }
            summary = {
                "results": results,
                "group_subtasks": groups | {"exam": list(groups)},
                "n-shot": dict.fromkeys(tasks, fewshot_count),
                "n-samples": {task: {"effective": size} for task, size in sizes.items()},
                "higher_is_better": {name: {"acc": True} for name in members},
                "model_name": f"{arm}-{run}",
            }
            (directory / f"results_{_TIMESTAMP}.json").write_text(json.dumps(summary))
            means[arm] += float(results["exam"]["acc,none"]) / run_count
    return means


def main() -> None:
    """Measure the time and peak memory for 0 and 5 shots, and save them as evaluation_logs.json."""
    arguments = "compare mine=mine control=control --arm mine --baseline control".split()
    results = {}
    for fewshot_count in (0, 5):
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = Path(temporary_directory)
            write_group_logs(root, 14_000, 57, 10, fewshot_count)
            measurement = {
                "mb": round(sum(path.stat().st_size for path in root.rglob("*.jsonl")) / 1e6),
                **measure_command([sys.executable, "-m", "cnli_study", *arguments], root),
            }
        results[f"20 logs of MMLU's size, {fewshot_count}-shot"] = measurement
        print(fewshot_count, measurement, flush=True)
    save_results("evaluation_logs", results)


if __name__ == "__main__":
    main()
