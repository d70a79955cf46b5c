# The paper's comparison and model, with a schedule short enough for two CPU cores. Each trial has
# its own SNLI subsample, taken from the union of the paper's subsamples.
study: short
model: FacebookAI/roberta-base@e2da8e2f811d1448a5b465c236feacd80ffbac7b
arms:
  - {like: snli, title: SNLI, pool: snli_published_union, draws: per_trial}
  - cnli
  - {like: cnli_seed, title: CNLI seeds, steps_like: cnli}
suites:
  - mnli
  - {name: stress_rebuilt, sample: 1000, sample_per: category}
  - glue_diagnostic
  - {name: hans, sample: 1500}
  - cnli_test
trials: 8
estimator: mean
epochs: 3
learning_rates: [3e-5]
batch_sizes: [32]
selection: [in_domain, last]
