# Repeats `small` with different random seeds and two placebo arms derived from CNLI. It tests which
# gains survive prior matching, and whether the placebos also gain.
extends: small
study: placebos
seed: 1
trials: 6
arms:
  - {like: snli, title: SNLI, pool: snli_published_union, draws: per_trial}
  - {like: cnli, placebos: [word_noise, shuffled_labels]}
  - {like: cnli_seed, title: CNLI seeds, steps_like: cnli}
contrasts:
  - {arm: cnli, baseline: snli}
  - {arm: cnli, baseline: cnli_seed}
  - {arm: cnli_word_noise, baseline: cnli_seed}
  - {arm: cnli_shuffled_labels, baseline: cnli_seed}
