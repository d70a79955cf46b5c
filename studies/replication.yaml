# Repeats the SNLI and CNLI arms of `short` with different random seeds.
extends: short
study: replication
seed: 2
arms:
  - {like: snli, title: SNLI, pool: snli_published_union, draws: per_trial}
  - cnli
selection: [in_domain]
