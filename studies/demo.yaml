# Fine-tunes on synthetic data in about nine minutes on 2 slow cores, and downloads no corpus. In
# the plain data the first word predicts the label, but in the first suite it does not. The
# counterfactual edits remove that spurious correlation, so the augmented arm should score higher
# there. The arms are user-defined, so the study defaults to the paired design: a subsample per
# trial, the paired mean and equal step counts.
study: demo
model: sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41
arms:
  - name: synthetic_augmented
    title: Augmented
    train: {synthetic: {kind: augmented, rows: 400, seed: 0}}
    validation: {synthetic: {kind: augmented, rows: 100, seed: 1}}
    placebos: [word_noise, shuffled_labels]
  - name: synthetic_plain
    title: Plain
    pool: {synthetic: {kind: plain, rows: 3000, seed: 2}}
    size: synthetic_augmented
    validation: {synthetic: {kind: plain, rows: 100, seed: 3}}
  - name: synthetic_seeds
    title: Seeds
    train: {synthetic: {kind: augmented, rows: 400, seed: 0}}
    validation: {synthetic: {kind: augmented, rows: 100, seed: 1}}
    subset: seeds
suites:
  - name: synthetic_shifted
    title: Synthetic shifted data
    data: {synthetic: {kind: plain, rows: 300, seed: 4, shortcut: 0.33}}
  - name: synthetic_stress
    title: Synthetic stress tests
    data: {synthetic: {kind: stress, rows: 180, seed: 5, shortcut: 0.33}}
    slices: [category]
    figure: figure2a
  - name: synthetic_diagnostic
    title: Synthetic diagnostics
    data: {synthetic: {kind: diagnostic, rows: 120, seed: 6}}
    metrics: [r3]
    slices: [category]
    figure: figure2b
trials: 4
epochs: 3
learning_rates: [2e-4]
batch_sizes: [16]
validate_every: 25
keep: none
