# One trial with the paper's 20 epochs, to check whether the scores of `short` are representative.
extends: short
study: long
arms:
  - {like: snli, title: SNLI, pool: snli_published_union, draws: per_trial}
  - cnli
trials: 1
epochs: 20
learning_rates: [2e-5]
