# The paper's study with the control arms that it lacks. Any arm can use these options.
study: controls
arms:
  - snli
  - cnli
  - cnli_seed
  # Separates the effect of more data from that of five times as many optimiser steps.
  - {name: cnli_seed_long, like: cnli_seed, steps_like: cnli}
  # Sampled by row, SNLI has about twice as many distinct premises as the paper's subsamples.
  - {name: snli_rows, like: snli, unit: row}
  # Compares premise edits with hypothesis edits.
  - {name: cnli_premise_edits, like: cnli, subset: premise_edits}
  - {name: cnli_hypothesis_edits, like: cnli, subset: hypothesis_edits}
  # Hypothesis-only baselines, which measure annotation artifacts.
  - {name: snli_no_premise, like: snli, input: hypothesis}
  - {name: cnli_no_premise, like: cnli, input: hypothesis}
# Estimates the break-even price of an edit.
sweep: {arm: cnli, baseline: snli, fractions: [0.125, 0.25, 0.5]}
contrasts:
  - {arm: cnli, baseline: snli}
  - {arm: cnli, baseline: cnli_seed}
  - {arm: cnli, baseline: cnli_seed_long}
  - {arm: cnli, baseline: snli_rows}
  - {arm: cnli_premise_edits, baseline: cnli_hypothesis_edits}
  - {arm: cnli_no_premise, baseline: snli_no_premise}
claims: []
selection: [in_domain, last]
