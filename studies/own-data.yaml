# Compares Llama-2-70B's edits (Nguyen et al. 2024) with CNLI's human edits and with SNLI. Copy this
# file next to the directory llama2_edits/, as docs/own-data.md describes.
extends: small
study: llama2
trials: 1
arms:
  - name: llama2
    title: Llama 2 edits
    train: {path: llama2_edits/train.tsv, seeds: llama2_edits/seeds.tsv}
    validation: cnli_dev
  - {like: cnli, size: llama2}
  - {like: snli, title: SNLI, pool: snli_published_union, size: llama2, draws: per_trial}
