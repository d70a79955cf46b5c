"""Test decoders and LoRA against stock transformers and peft, and studies of several models."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer

from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.errors import StudyError
from cnli_study.base.table_files import read_tsv
from cnli_study.config.load import load_study
from cnli_study.model.resume import ResumeFile
from tiny import (
    AUGMENTED,
    REPORT_TARGETS,
    RUN_TARGETS,
    build_plan,
    count_pending_jobs,
    load_table,
    run_cli,
    run_study,
    write_model,
    write_study,
)

END_TOKEN = "<|endoftext|>"
MODELS = ["./model", {"name": "adapted", "model": "./model", "lora": 2, "learning_rates": [1e-2]}]


def write_decoder(model_type):
    """Write a decoder like those on the Hub, with no padding token and no input separator."""
    bpe_tokenizer = ByteLevelBPETokenizer()
    bpe_tokenizer.train(
        ["pool.tsv"], vocab_size=400, special_tokens=[END_TOKEN], show_progress=False
    )
    Path(model_type).mkdir()
    bpe_tokenizer.save_model(model_type)
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(model_type, padding_side="left")
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
    }
    token_ids = {
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 5 if model_type == "llama" else None,
    }
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=400, initializer_range=0.2, **sizes, **token_ids
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model_type)
    tokenizer.save_pretrained(model_type)


@pytest.mark.parametrize(("model_type", "lora_rank"), [("gpt2", 0), ("gpt2", 2), ("llama", 0), ("llama", 2), ("bert", 2), ("distilbert", 2)])  # fmt: skip
def test_stored_logits_match_unbatched_checkpoint(project, model_type, lora_rank):
    write_model(Path(model_type), model_type) if "bert" in model_type else write_decoder(model_type)
    (run,) = run_study(RUN_TARGETS, model=f"./{model_type}", lora=lora_rank, arms=[AUGMENTED]).runs
    checkpoint = run.spec.link / "checkpoints" / "in_domain"
    model_class = (
        AutoPeftModelForSequenceClassification
        if lora_rank
        else transformers.AutoModelForSequenceClassification
    )
    model = model_class.from_pretrained(checkpoint, num_labels=3).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    examples = pd.read_csv("test.tsv", sep="\t")[:20]
    encodings = [
        tokenizer(row.premise, row.hypothesis, return_tensors="pt") for row in examples.itertuples()
    ]
    with torch.no_grad():
        expected = torch.cat([model(**encoding).logits for encoding in encodings])
    actual = pd.read_parquet(run.spec.link / "predictions/in_domain/test.parquet").filter(
        like="logit"
    )
    np.testing.assert_allclose(actual[:20], expected, atol=2e-4)
    if "bert" not in model_type:
        assert (
            tokenizer.decode(encodings[0]["input_ids"][0])
            == f"{END_TOKEN}{examples.premise[0]}{END_TOKEN}{examples.hypothesis[0]}"
        )
    if lora_rank:
        (weights_path,) = checkpoint.glob("*.safetensors")
        weights = load_file(weights_path)
        assert not any("embed" in name or "base_layer" in name for name in weights)
        assert all(weight.abs().sum() > 0 for name, weight in weights.items() if "lora_B" in name)


def test_lora_resumes_exactly_from_trainable_weights(project, monkeypatch):
    def train_and_read_adapters():
        (run,) = run_study(
            RUN_TARGETS, lora=2, arms=[AUGMENTED], keep="all", save_every_seconds=0
        ).runs
        return ((run.spec.link / "checkpoints" / "last") / "adapter_model.safetensors").read_bytes()

    expected, original_save = train_and_read_adapters(), ResumeFile.save_state
    shutil.rmtree("results")

    def save_and_stop(self, state):
        original_save(self, state)
        assert all(
            any(substring in name for substring in ("lora", "modules_to_save"))
            for name in state["stepper"]["model"]
        )
        self.stop_requested = state["progress"]["step"] == 7

    monkeypatch.setattr(ResumeFile, "save_state", save_and_stop)
    with pytest.raises(StudyError, match="step 7"):
        train_and_read_adapters()
    assert train_and_read_adapters() == expected


def test_arms_are_compared_within_each_model(project, take_step_count):
    """Every model trains every arm, and adding a model reuses the first model's runs."""
    single_model_contrasts = load_table(run_study(trials=3), "contrasts")
    steps_per_model = take_step_count()
    plan = run_study(REPORT_TARGETS, trials=3, model="./model", models=MODELS)
    assert take_step_count() == steps_per_model
    runs, contrasts = load_table(plan, "runs"), load_table(plan, "contrasts")
    assert runs.groupby(["model", "lr"]).size().to_dict() == {
        ("adapted", 1e-2): 6,
        ("model", 3e-3): 6,
    }
    columns = ["difference", "low", "high"]
    assert filter_rows(contrasts, model="model")[columns].equals(single_model_contrasts[columns])
    primary_contrast = filter_rows(
        contrasts, model="model", selection="in_domain", slice="all"
    ).iloc[0]
    assert primary_contrast["low_adjusted"] == primary_contrast["low"]
    scores = filter_rows(load_table(plan, "scores"), model="adapted", selection="last", slice="all")
    medians = scores.groupby("arm")["value"].median()
    (difference,) = filter_rows(contrasts, model="adapted", selection="last", slice="all")[
        "difference"
    ]
    assert difference == pytest.approx(medians["aug"] - medians["plain"])
    assert all(
        (plan.study_directory / "figures" / name).exists()
        for name in ("models.png", "adapted/figure1.pdf")
    )
    assert "nothing that the study does not use" in run_cli("clean", "study.yaml")
    run_cli("export", "study.yaml", "-o", "runs.zip")
    run_cli("analyse", "runs.zip", "--out", "out")
    assert read_tsv(Path("out/tables/contrasts.tsv")).equals(contrasts)


def test_models_have_separate_fetch_jobs_and_trials(project):
    write_model(Path("roberta"), "roberta")
    models = ["./model", {"model": "./roberta", "learning_rates": [1e-3, 2e-3]}]
    plan, _ = build_plan(models=models, search="grid", grid_seeds=[1])
    assert list(Counter(run.name.model for run in plan.runs).items()) == [
        ("model", 2),
        ("roberta", 4),
    ]
    job_counts = count_pending_jobs("--configfile", "study.yaml")
    assert (
        job_counts["fetch_model"],
        job_counts["fetch_further_model"],
        job_counts["finetune"],
    ) == (1, 1, 6)
    assert load_study([Path("study.yaml")], {"model": "./roberta"}).models == []
    for overrides, message in (
        ({"models": ["./roberta"]}, "either"),
        ({"models": ["./model"] * 2}, "used twice"),
    ):
        with pytest.raises(StudyError, match=message):
            load_study([write_study(**overrides)])
