format_version: 1
study: replication
model: FacebookAI/roberta-base@e2da8e2f811d1448a5b465c236feacd80ffbac7b
trust_remote_code: false
allow_pickle: false
arms:
- name: snli
  title: SNLI
  pool:
    name: snli_published_union
    files:
    - url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/snlisub0/train.jsonl
      mirror: snli_published/snlisub0/train.jsonl
      sha256: 665afb189079d2c424f5fef98f7392b36632f027594db807202109803e20efaa
      bytes: 1382273
      rows: 8329
    - url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/snlisub1/train.jsonl
      mirror: snli_published/snlisub1/train.jsonl
      sha256: f416184324cd1a31ce95917c942a57701b7462a37af62d0d70ee880b888aa52b
      bytes: 1394803
      rows: 8315
    - url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/snlisub3/train.jsonl
      mirror: snli_published/snlisub3/train.jsonl
      sha256: 58b15a0184b2e27431a41281c076689845af7f7a04a593c9b7e5d8339c4d909a
      bytes: 1386040
      rows: 8316
    - url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/snlisub4/train.jsonl
      mirror: snli_published/snlisub4/train.jsonl
      sha256: 4d99827bef638f7d49530f6e8a8972cf482366e9697651e35a6fdb3addda562f
      bytes: 1387285
      rows: 8316
    distinct: true
    credit: SNLI, as subsampled by Huang, Liu and Bowman (2020)
    licence: MIT; the text is SNLI's, CC BY-SA 4.0
  size: 8330
  draws: per_trial
  exclude:
  - name: snli_dev
    files:
    - archive:
        url: https://nlp.stanford.edu/projects/snli/snli_1.0.zip
        sha256: afb3d70a5af5d8de0d9d81e2637e0fb8c22d1235c2749d83125ca43dab0dbd3e
        bytes: 94550081
      member: snli_1.0/snli_1.0_dev.jsonl
      hub: stanfordnlp/snli@cdb5c3d5eed6ead6e5a341c8e56e669bb666725b
      split: validation
      mirror: snli/snli_1.0_dev.jsonl
      sha256: 9c03faff70182ef086ebfeed2cffbabb5fcc6a84a8b3314decbbb5b01f07f4bf
      bytes: 9745714
      rows: 9842
    credit: Bowman, Angeli, Potts and Manning (2015)
    licence: CC BY-SA 4.0
  - quoting: csv
    name: cnli_dev
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/original/dev.tsv
      mirror: cnli/original/dev.tsv
      sha256: 27ef042f87b7181c79609b56734caed8fb9c09ba2627d0fe876f7248141fdff7
      bytes: 24322
      rows: 200
      constants:
        part: original
        role: seed
      rows_per_group: 1
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_premise/dev.tsv
      mirror: cnli/revised_premise/dev.tsv
      sha256: 71574ca354961e571c6d7008cbe1eabcc1c1e955a926db6d11a1cb9657cf5033
      bytes: 50472
      rows: 400
      constants:
        part: revised_premise
        role: edit
        edited_side: premise
      rows_per_group: 2
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_hypothesis/dev.tsv
      mirror: cnli/revised_hypothesis/dev.tsv
      sha256: 9111cba776aa125900e8c2bae73db86540398d735cfcf7f9f15d49bb5ec20d31
      bytes: 48873
      rows: 400
      constants:
        part: revised_hypothesis
        role: edit
        edited_side: hypothesis
      rows_per_group: 2
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0; derived from SNLI, so CC BY-SA 4.0 probably applies too
  - quoting: csv
    name: cnli_test
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/original/test.tsv
      mirror: cnli/original/test.tsv
      sha256: 07154b31ea7cf1bb0ac33e37bec143b928edbf2c964a73988973e5c0fe039b07
      bytes: 49514
      rows: 400
      constants:
        part: original
        role: seed
      rows_per_group: 1
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_premise/test.tsv
      mirror: cnli/revised_premise/test.tsv
      sha256: 808f4689dcfe71da62bc9395260fe45dd6f3771f0d867783dff913cb8d2fe7aa
      bytes: 101221
      rows: 800
      constants:
        part: revised_premise
        role: edit
        edited_side: premise
      rows_per_group: 2
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_hypothesis/test.tsv
      mirror: cnli/revised_hypothesis/test.tsv
      sha256: eff28a3c8c4a99150a81b36ad1c4840a9ea91ad0f488e514b1c143d12a4032b5
      bytes: 98865
      rows: 800
      constants:
        part: revised_hypothesis
        role: edit
        edited_side: hypothesis
      rows_per_group: 2
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0; derived from SNLI, so CC BY-SA 4.0 probably applies too
  validation:
    name: snli_dev
    files:
    - archive:
        url: https://nlp.stanford.edu/projects/snli/snli_1.0.zip
        sha256: afb3d70a5af5d8de0d9d81e2637e0fb8c22d1235c2749d83125ca43dab0dbd3e
        bytes: 94550081
      member: snli_1.0/snli_1.0_dev.jsonl
      hub: stanfordnlp/snli@cdb5c3d5eed6ead6e5a341c8e56e669bb666725b
      split: validation
      mirror: snli/snli_1.0_dev.jsonl
      sha256: 9c03faff70182ef086ebfeed2cffbabb5fcc6a84a8b3314decbbb5b01f07f4bf
      bytes: 9745714
      rows: 9842
    credit: Bowman, Angeli, Potts and Manning (2015)
    licence: CC BY-SA 4.0
  validation_rows: 1000
- name: cnli
  title: CNLI
  train:
  - quoting: csv
    name: cnli_train
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/original/train.tsv
      mirror: cnli/original/train.tsv
      sha256: 016b1657b1c0eb89e163aa194e5e2da6ca890fd6e97ee42c33de914e7e0a7ce6
      bytes: 196249
      rows: 1666
      constants:
        part: original
        role: seed
      rows_per_group: 1
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_premise/train.tsv
      mirror: cnli/revised_premise/train.tsv
      sha256: 8d5875ce955c7f0f6a6e631c19feb2ca2cfdeb73042c8f507debcf0eb4e5947d
      bytes: 401674
      rows: 3332
      constants:
        part: revised_premise
        role: edit
        edited_side: premise
      rows_per_group: 2
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_hypothesis/train.tsv
      mirror: cnli/revised_hypothesis/train.tsv
      sha256: f2ce2d504263308d316b8c7cc17a101291f2aba11fcd55cf402299172508821b
      bytes: 391765
      rows: 3332
      constants:
        part: revised_hypothesis
        role: edit
        edited_side: hypothesis
      rows_per_group: 2
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0; derived from SNLI, so CC BY-SA 4.0 probably applies too
  validation:
    quoting: csv
    name: cnli_dev
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/original/dev.tsv
      mirror: cnli/original/dev.tsv
      sha256: 27ef042f87b7181c79609b56734caed8fb9c09ba2627d0fe876f7248141fdff7
      bytes: 24322
      rows: 200
      constants:
        part: original
        role: seed
      rows_per_group: 1
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_premise/dev.tsv
      mirror: cnli/revised_premise/dev.tsv
      sha256: 71574ca354961e571c6d7008cbe1eabcc1c1e955a926db6d11a1cb9657cf5033
      bytes: 50472
      rows: 400
      constants:
        part: revised_premise
        role: edit
        edited_side: premise
      rows_per_group: 2
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_hypothesis/dev.tsv
      mirror: cnli/revised_hypothesis/dev.tsv
      sha256: 9111cba776aa125900e8c2bae73db86540398d735cfcf7f9f15d49bb5ec20d31
      bytes: 48873
      rows: 400
      constants:
        part: revised_hypothesis
        role: edit
        edited_side: hypothesis
      rows_per_group: 2
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0; derived from SNLI, so CC BY-SA 4.0 probably applies too
suites:
- name: mnli
  title: MNLI
  data:
    extra:
      genre: genre
    name: mnli_dev
    files:
    - archive:
        url: https://cims.nyu.edu/~sbowman/multinli/multinli_1.0.zip
        sha256: 049f507b9e36b1fcb756cfd5aeb3b7a0cfcb84bf023793652987f7e7e0957822
        bytes: 226850426
      member: multinli_1.0/multinli_1.0_dev_matched.jsonl
      hub: nyu-mll/multi_nli@da70db2af9d09693783c3320c4249840212ee221
      split: validation_matched
      mirror: mnli/multinli_1.0_dev_matched.jsonl
      sha256: 9db14e02591c51b7c0401802382f01602ce97c21697a68a263f8c4b5958229a6
      bytes: 12925073
      rows: 9815
      constants:
        section: matched
    - archive:
        url: https://cims.nyu.edu/~sbowman/multinli/multinli_1.0.zip
        sha256: 049f507b9e36b1fcb756cfd5aeb3b7a0cfcb84bf023793652987f7e7e0957822
        bytes: 226850426
      member: multinli_1.0/multinli_1.0_dev_mismatched.jsonl
      hub: nyu-mll/multi_nli@da70db2af9d09693783c3320c4249840212ee221
      split: validation_mismatched
      mirror: mnli/multinli_1.0_dev_mismatched.jsonl
      sha256: 65f3a993919f6a26f1468145a7ea2a7d8f5da175f1fee93a14315ba4fda0fd0e
      bytes: 13460535
      rows: 9832
      constants:
        section: mismatched
    credit: Williams, Nangia and Bowman (2018)
    licence: mixed open licences
  slices:
  - section
  - genre
- name: stress_rebuilt
  title: Stress tests (rebuilt)
  data:
    columns:
      label: gold_label
    name: stress_released
    files:
    - url: https://raw.githubusercontent.com/shashiniyer/adversarial_nli_gpt2/09a39315ccab76ded245f33d6aeb395e2830089c/raw_data/Stress%20Tests/Antonym/multinli_0.9_antonym_matched.jsonl
      mirror: stress/multinli_0.9_antonym_matched.jsonl
      sha256: 452f6c447f1775e693499e0916fe27163548a9b0f830373013d47e986ab42d62
      bytes: 2420507
      rows: 1561
      constants:
        category: antonym
    - url: https://raw.githubusercontent.com/shashiniyer/adversarial_nli_gpt2/09a39315ccab76ded245f33d6aeb395e2830089c/raw_data/Stress%20Tests/Antonym/multinli_0.9_antonym_mismatched.jsonl
      mirror: stress/multinli_0.9_antonym_mismatched.jsonl
      sha256: dc59119c588ddf1df435f1efb0559a640b2ebf7fb56c55c9e991b48500418ef5
      bytes: 2901957
      rows: 1734
      constants:
        category: antonym
    - url: https://raw.githubusercontent.com/shashiniyer/adversarial_nli_gpt2/09a39315ccab76ded245f33d6aeb395e2830089c/raw_data/Stress%20Tests/Numerical_Reasoning/multinli_0.9_quant_hard.jsonl
      mirror: stress/multinli_0.9_quant_hard.jsonl
      sha256: 6d26f8f192a8c94a1e7ec9ecd1cdc3426cc1e3e65a86885b4df6bd2e45a9a539
      bytes: 3880560
      rows: 7596
      constants:
        category: numerical_reasoning
    credit: Naik et al. (2018)
    licence: none named; fetched from a third party's copy in a GPL-3.0 repository
  perturb:
    extra:
      genre: genre
    verbatim: true
    name: mnli_dev
    files:
    - archive:
        url: https://cims.nyu.edu/~sbowman/multinli/multinli_1.0.zip
        sha256: 049f507b9e36b1fcb756cfd5aeb3b7a0cfcb84bf023793652987f7e7e0957822
        bytes: 226850426
      member: multinli_1.0/multinli_1.0_dev_matched.jsonl
      hub: nyu-mll/multi_nli@da70db2af9d09693783c3320c4249840212ee221
      split: validation_matched
      mirror: mnli/multinli_1.0_dev_matched.jsonl
      sha256: 9db14e02591c51b7c0401802382f01602ce97c21697a68a263f8c4b5958229a6
      bytes: 12925073
      rows: 9815
      constants:
        section: matched
    - archive:
        url: https://cims.nyu.edu/~sbowman/multinli/multinli_1.0.zip
        sha256: 049f507b9e36b1fcb756cfd5aeb3b7a0cfcb84bf023793652987f7e7e0957822
        bytes: 226850426
      member: multinli_1.0/multinli_1.0_dev_mismatched.jsonl
      hub: nyu-mll/multi_nli@da70db2af9d09693783c3320c4249840212ee221
      split: validation_mismatched
      mirror: mnli/multinli_1.0_dev_mismatched.jsonl
      sha256: 65f3a993919f6a26f1468145a7ea2a7d8f5da175f1fee93a14315ba4fda0fd0e
      bytes: 13460535
      rows: 9832
      constants:
        section: mismatched
    credit: Williams, Nangia and Bowman (2018)
    licence: mixed open licences
  slices:
  - category
  sample: 1000
  sample_per: category
  figure: figure2a
- name: glue_diagnostic
  title: GLUE diagnostics
  data:
    flags:
      lexical_semantics: Lexical_Semantics
      predicate_argument_structure: Predicate-Argument_Structure
      logic: Logic
      knowledge: Knowledge_&_Commonsense
    name: glue_diagnostic
    files:
    - url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/val/glue_diagnostic/cnli.jsonl
      mirror: glue_diagnostic/cnli.jsonl
      sha256: c674f467ff61b2f6d4d5dd18ea5a46c4f26924a493b903f9d53abea7e9c6add5
      bytes: 416702
      rows: 1104
    credit: Wang et al. (2019)
    licence: MIT for this copy
  metrics:
  - r3
  slices:
  - lexical_semantics
  - predicate_argument_structure
  - logic
  - knowledge
  figure: figure2b
- name: hans
  title: HANS
  data:
    quoting: none
    extra:
      heuristic: heuristic
    name: hans
    files:
    - url: https://raw.githubusercontent.com/tommccoy1/hans/7299f6f657089ce06a0f98e7e81f8d0f5b7741ce/heuristics_evaluation_set.txt
      mirror: hans/heuristics_evaluation_set.txt
      sha256: c55b62feef9913070e88f38938dc2492018c945ac81f70139346472494124e79
      bytes: 15462062
      rows: 30000
    credit: McCoy, Pavlick and Linzen (2019)
    licence: MIT
  slices:
  - label
  - heuristic+label
  overall: false
  sample: 1500
- name: cnli_test
  title: CNLI test
  data:
    quoting: csv
    name: cnli_test
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/original/test.tsv
      mirror: cnli/original/test.tsv
      sha256: 07154b31ea7cf1bb0ac33e37bec143b928edbf2c964a73988973e5c0fe039b07
      bytes: 49514
      rows: 400
      constants:
        part: original
        role: seed
      rows_per_group: 1
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_premise/test.tsv
      mirror: cnli/revised_premise/test.tsv
      sha256: 808f4689dcfe71da62bc9395260fe45dd6f3771f0d867783dff913cb8d2fe7aa
      bytes: 101221
      rows: 800
      constants:
        part: revised_premise
        role: edit
        edited_side: premise
      rows_per_group: 2
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_hypothesis/test.tsv
      mirror: cnli/revised_hypothesis/test.tsv
      sha256: eff28a3c8c4a99150a81b36ad1c4840a9ea91ad0f488e514b1c143d12a4032b5
      bytes: 98865
      rows: 800
      constants:
        part: revised_hypothesis
        role: edit
        edited_side: hypothesis
      rows_per_group: 2
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0; derived from SNLI, so CC BY-SA 4.0 probably applies too
  metrics:
  - accuracy
  - consistency
  slices:
  - part
data_seed: 0
allow_leakage: false
search: random
trials: 8
seed: 2
grid_seeds:
- 1
- 2
- 3
learning_rates:
- 3.0e-05
batch_sizes:
- 32
epochs: 3
warmup: 0.1
weight_decay: 0.01
clip_norm: 1.0
max_length: 256
precision: auto
validate_every: 100
patience: 100
selection:
- in_domain
select_on:
- mnli
- stress_rebuilt
- glue_diagnostic
selection_rows: 500
contrasts:
- arm: cnli
  baseline: snli
primary:
  arm: cnli
  baseline: snli
  suite: mnli
margin: 0.01
margin_r3: 0.02
resamples: 1000
claims:
- text: On MNLI, CNLI is no better than SNLI.
  test: no_better
  arm: cnli
  baselines:
  - snli
  'on':
  - mnli/all
- text: On most of the other nine diagnostic categories, CNLI is like SNLI.
  test: mostly_alike
  arm: cnli
  baselines:
  - snli
  'on':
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
  'on':
  - hans/non_entailment
  threshold: 0.03
sweep: null
quote_examples: true
partial: false
estimator: mean
