# The paper's study: 7 training sets x 20 trials. These are also the defaults of every other study,
# which overrides the top-level keys that it sets. docs/configuration.md covers arms, suites and
# corpora.

# Version of the study file format.
format_version: 1
# Directory name under results/. A study file without it uses its file name.
study: paper

## Task, model and data

# `nli`, `nli_two_way`, `sentiment`, or a mapping such as `{inputs: [question, passage], labels:
# [no, yes]}`. For a command, `target` may replace `labels`.
task: nli
# A Hub id, preferably pinned as `id@revision`, or a local directory.
model: FacebookAI/roberta-base@e2da8e2f811d1448a5b465c236feacd80ffbac7b
# Several models or commands, each trained on every arm. Replaces `model`.
models: []
# LoRA rank. 0 trains all parameters.
lora: 0
# Whether to run code shipped with the model.
trust_remote_code: false
# Whether to load pickled weights if a model has no safetensors.
allow_pickle: false
# Training conditions: built-in names or mappings.
arms: [snli, cnli, cnli_seed]
# Test sets. `stress` (the paper's pooled file) and `anli` are opt-in.
suites: [mnli, stress_rebuilt, glue_diagnostic, hans, cnli_test]
# Random seed for subsamples, held-out rows, suite samples, typos and the bootstrap.
data_seed: 0
# Whether to continue when the audit finds test examples or near duplicates in training, or test
# examples in validation.
allow_leakage: false

## Trials

# `random` visits hyperparameter combinations in seeded order; `grid` runs each with every grid
# seed.
search: random
# Runs per training set in a random search. Increasing it keeps earlier trials.
trials: 20
# Trial counts of the interim analyses, such as `[5, 10, 20]`. Replaces `trials`.
looks: []
# Random seed of the random search.
seed: 0
# Random seeds of a grid search.
grid_seeds: [1, 2, 3]
# Peak learning rates to search.
learning_rates: [1e-5, 2e-5, 3e-5]
# Batch sizes to search.
batch_sizes: [32, 64]

## Recipe

# A run takes rows * epochs // batch size steps.
epochs: 20
# Fraction of steps for learning rate warmup, followed by linear decay to 0.
warmup: 0.1
# AdamW weight decay, except on biases and normalisation gains.
weight_decay: 0.01
# Maximum gradient norm.
clip_norm: 1.0
# Maximum tokens per row. The longer input is truncated first.
max_length: 256
# `bf16`, `fp16`, `fp32`, or `auto`: bf16 where supported, else fp16 on a GPU if the model tolerates
# it, else fp32.
precision: auto
# Steps between validations. The final step is also validated.
validate_every: 100
# Validations without improvement after which a selection rule freezes.
patience: 100
# Checkpoints to score: best on the arm's validation set, best on the suite, and final.
selection: [in_domain, on_suite, last]
# Metric for checkpoint selection, such as `macro_f1` or `log_loss`.
selection_metric: accuracy
# Suites that `on_suite` selects on.
select_on: [mnli, stress_rebuilt, glue_diagnostic]
# Rows per suite that `on_suite` selects on.
selection_rows: 500

## Analysis

# Pairs of arms to compare. If empty, the first arm is compared with each other arm.
contrasts:
  - {arm: cnli, baseline: snli}
  - {arm: cnli, baseline: cnli_seed}
# The primary endpoint. If null, the first contrast on the first suite.
primary: {arm: cnli, baseline: snli, suite: mnli, slice: all}
# Suites whose unweighted mean is reported as the suite `average`. A list in the primary's `suite`
# sets it.
average: []
# `median` (difference of medians) or `mean` (mean paired difference).
estimator: median
# Equivalence margin for accuracy, macro-F1, consistency and scores. Set it before running.
margin: 0.01
# Equivalence margin for R3.
margin_r3: 0.02
# Number of bootstrap resamples.
resamples: 1000
# Also trains an arm and its baseline at smaller sizes: `{arm: a, baseline: b, fractions: [0.5]}`.
sweep: null
# Statements to mark as supported, contradicted or inconclusive.
claims:
  - text: On MNLI, CNLI is no better than SNLI.
    test: no_better
    arm: cnli
    baselines: [snli]
    on: [mnli/all]
  - text: On MNLI, CNLI is better than its seeds.
    test: better
    arm: cnli
    baselines: [cnli_seed]
    on: [mnli/all]
  - text: On negation, CNLI is worse than both SNLI and its seeds.
    test: worse
    arm: cnli
    baselines: [snli, cnli_seed]
    on: [stress_rebuilt/negation]
  - text: On most of the other nine diagnostic categories, CNLI is like SNLI.
    test: mostly_alike
    arm: cnli
    baselines: [snli]
    on:
      - stress_rebuilt/antonym
      - stress_rebuilt/numerical_reasoning
      - stress_rebuilt/word_overlap
      - stress_rebuilt/length_mismatch
      - stress_rebuilt/spelling_error
      - glue_diagnostic/lexical_semantics
      - glue_diagnostic/predicate_argument_structure
      - glue_diagnostic/logic
      - glue_diagnostic/knowledge
  - text: On HANS non-entailment, scores stay below 3%.
    test: below
    threshold: 0.03
    on: [hans/non_entailment]
  - text: CNLI has about twice its seeds' 4-grams, and about 70% of SNLI's 2-, 3- and 4-grams.
    test: ngram_ratios
    ratios:
      - {arm: cnli, baseline: cnli_seed, n: [4], low: 1.8, high: 2.2}
      - {arm: cnli, baseline: snli, n: [2, 3, 4], low: 0.6, high: 0.8}
# Whether the report quotes corpus text: contested examples, and words that predict a label.
quote_examples: true
# Matplotlib style file for the figures.
figure_style: null
# Whether to report on the runs finished so far, under partial/.
partial: false

## Execution settings. Changing these does not retrain any run.

# Directory of corpora, tried before the network. If null, $CNLI_STUDY_MIRROR.
mirror: null
# Whether to fail instead of downloading a corpus that the mirror lacks.
offline: false
# Download cache for all studies, relative to the working directory.
cache: resources
# Weights to keep after evaluation: `in_domain`, `all` or `none`.
keep: in_domain
# `K/N` trains and evaluates every Nth trial from the Kth, and writes no tables.
part: null
# Whether imported runs, which have no weights, may be retrained for a new suite or selection.
retrain: false
# `cpu`, `cuda`, or `auto`, which uses a GPU if available.
device: auto
# Number of jobs that share one local GPU. `auto` is 1 to 4, as cores and free memory allow.
jobs_per_gpu: auto
# CPU threads per training or evaluation job. 0 chooses from the cores, memory and runs.
threads_per_job: 0
# `auto` is padding-free for BERT and RoBERTa; `stock` is transformers' forward pass; `graph` adds a
# CUDA graph.
forward: auto
# Maximum rows per micro-batch. Gradients accumulate to the same step.
micro_batch: null
# Whether to recompute activations in the backward pass. If null, only when they would not fit in
# memory.
gradient_checkpointing: null
# Tokens per prediction batch. If null, 4,096 on a CPU and 65,536 on a GPU, or fewer for a hidden
# size above 1,500.
prediction_tokens: null
# Interval between saves of resume state.
save_every_seconds: 600
# accelerate trackers that receive losses and validation scores, such as `[tensorboard]`.
trackers: []
