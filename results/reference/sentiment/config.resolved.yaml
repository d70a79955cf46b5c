format_version: 1
study: sentiment
task: sentiment
model: cross-encoder/ms-marco-MiniLM-L6-v2@233902d25c440f23af6f7d6e94d2946bac0bee0a
trust_remote_code: false
allow_pickle: false
arms:
- name: imdb_cad
  title: Revised IMDb
  train:
  - quoting: csv
    columns:
      group: batch_id
    name: imdb_cad_train
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/train_paired.tsv
      mirror: imdb_cad/train_paired.tsv
      sha256: 7ac50ca3d70890f80e11ee59955cdbfc43f26b5078d0603717817ab224d2af18
      bytes: 3179425
      rows: 3414
    link: first_in_group
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0
  validation:
    quoting: csv
    columns:
      group: batch_id
    name: imdb_cad_dev
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/dev_paired.tsv
      mirror: imdb_cad/dev_paired.tsv
      sha256: 4c2d8a70cbce23eba27fb1f0bb5043cf044811912435cf8d10c3ea6fc7a51363
      bytes: 466175
      rows: 490
    link: first_in_group
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0
- name: imdb
  title: IMDb
  pool:
    labels:
      '0': negative
      '1': positive
    name: imdb_train
    files:
    - hub: stanfordnlp/imdb@e6281661ce1c48d982bc483cf8a173c1bbeb5d31
      split: train
      mirror: imdb/train.parquet
      sha256: a37ec9825a2656aa612eaab57cdc4d735c2936c8d46352d6521bf904cbbe6dfb
      bytes: 33503654
      rows: 25000
    distinct: true
    sort: true
    credit: Maas et al. (2011)
    licence: none named
  size: imdb_cad
  draws: per_trial
  exclude:
  - quoting: csv
    columns:
      group: batch_id
    name: imdb_cad_train
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/train_paired.tsv
      mirror: imdb_cad/train_paired.tsv
      sha256: 7ac50ca3d70890f80e11ee59955cdbfc43f26b5078d0603717817ab224d2af18
      bytes: 3179425
      rows: 3414
    link: first_in_group
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0
  - quoting: csv
    columns:
      group: batch_id
    name: imdb_cad_dev
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/dev_paired.tsv
      mirror: imdb_cad/dev_paired.tsv
      sha256: 4c2d8a70cbce23eba27fb1f0bb5043cf044811912435cf8d10c3ea6fc7a51363
      bytes: 466175
      rows: 490
    link: first_in_group
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0
  - quoting: csv
    columns:
      group: batch_id
    name: imdb_cad_test
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/test_paired.tsv
      mirror: imdb_cad/test_paired.tsv
      sha256: 9534b20850205c59015b313983cae7afb31c54c04ffcbd19cea7f1bce5011275
      bytes: 907811
      rows: 976
    link: first_in_group
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0
  - quoting: csv
    name: imdb_contrast
    files:
    - url: https://raw.githubusercontent.com/allenai/contrast-sets/e2b87316ba7b30093bc9ffbc340e6550cab79f67/IMDb/data/test_original.tsv
      mirror: imdb_contrast/test_original.tsv
      sha256: 9dc78ddeb5cb6ff6060d24df33a83b6d29f9828994f4b1a5e0086f7e774713bd
      bytes: 452024
      rows: 488
      constants:
        role: seed
      rows_per_group: 1
    - url: https://raw.githubusercontent.com/allenai/contrast-sets/e2b87316ba7b30093bc9ffbc340e6550cab79f67/IMDb/data/test_contrast.tsv
      mirror: imdb_contrast/test_contrast.tsv
      sha256: 3bcb3bd41218b6a5d7bef7fe020a243919f3df0f12f55291b25ef8bbdbe04173
      bytes: 453717
      rows: 488
      constants:
        role: edit
      rows_per_group: 1
    credit: Gardner et al. (2020)
    licence: none named
  validation_rows: 490
  max_words: 330
  max_characters: 1675
- name: imdb_cad_seed
  title: Revised IMDb's seeds
  train:
  - quoting: csv
    columns:
      group: batch_id
    name: imdb_cad_train
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/train_paired.tsv
      mirror: imdb_cad/train_paired.tsv
      sha256: 7ac50ca3d70890f80e11ee59955cdbfc43f26b5078d0603717817ab224d2af18
      bytes: 3179425
      rows: 3414
    link: first_in_group
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0
  validation:
    quoting: csv
    columns:
      group: batch_id
    name: imdb_cad_dev
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/dev_paired.tsv
      mirror: imdb_cad/dev_paired.tsv
      sha256: 4c2d8a70cbce23eba27fb1f0bb5043cf044811912435cf8d10c3ea6fc7a51363
      bytes: 466175
      rows: 490
    link: first_in_group
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0
  subset: seeds
  steps_like: imdb_cad
suites:
- name: amazon
  title: Amazon
  data:
    quoting: csv
    labels:
      '0': negative
      '1': negative
      '2': unlabelled
      '3': positive
      '4': positive
    name: amazon_test
    files:
    - url: https://raw.githubusercontent.com/infamous001/DATA-MOE-CARTOGRAPHY/41d2f83172ca321404f38484ba7e1352c93b7100/data/amazon/test.csv
      mirror: amazon/test.csv
      sha256: 7e584a77766aa19bde9b5261a21a5c0a18af0eb8aaf3a7bd6712026db150724c
      bytes: 1177719
      rows: 4000
    skip: ^(One|Two|Three|Four|Five) Stars?\b
    credit: Keung et al. (2020)
    licence: none named; fetched from a third party's copy
  sample: 2000
- name: yelp
  title: Yelp
  data:
    quoting: csv
    columns:
      label: label2
    labels:
      'Review Stars: 1.0': negative
      'Review Stars: 2.0': negative
      'Review Stars: 3.0': unlabelled
      'Review Stars: 4.0': positive
      'Review Stars: 5.0': positive
    name: yelp_test
    files:
    - url: https://raw.githubusercontent.com/AI-secure/aug-pe/a3f292f6fec7427b6a6e6d982b83b68c1f0a86d5/data/yelp/test.csv
      mirror: yelp/test.csv
      sha256: 8ec4a7352b5b54e68ebcb1d041ea45deda04e6f2d1d41bbb1eb24c5db3b4b0cf
      bytes: 3042046
      rows: 4455
    credit: Yelp reviews, in the copy of Xie et al. (2024)
    licence: Apache-2.0 for the repository; the text is Yelp's
  metrics:
  - accuracy
  - macro_f1
  sample: 1000
- name: semeval
  title: SemEval tweets
  data:
    name: semeval_tweets
    files:
    - url: https://raw.githubusercontent.com/maarten-deraedt/EMNLP2022-robustifying-sentiment-classification/cfac31f85626966bf9cb531a92ffe3f4835c1adf/datasets/OOD/semeval_balanced.tsv
      mirror: semeval/semeval_balanced.tsv
      sha256: fa3d67c90473333320a69f19d6786693db7c0ad8b61f28b5051fde90fff74e22
      bytes: 814941
      rows: 6462
    credit: SemEval tweets, in the copy of De Raedt et al. (2022)
    licence: none named; fetched from a third party's copy
  sample: 1000
- name: sst2
  title: SST-2
  data:
    delimiter: "\t"
    quoting: none
    columns:
      text: '1'
      label: '2'
    labels:
      '0': negative
      '1': positive
    name: sst2_test
    files:
    - url: https://raw.githubusercontent.com/clairett/pytorch-sentiment-classification/457ffd83de90a9d6d472d8ffc31bbffe40a8b236/data/SST2/test.tsv
      mirror: sst2/test.tsv
      sha256: 831169c7e2e429d6026e1bdbb542f33b636e3e596caad9602ebc953c205928b7
      bytes: 188749
      rows: 1821
    credit: Socher et al. (2013)
    licence: none named; fetched from a third party's copy
  sample: 1000
- name: imdb_cad_test
  title: Revised IMDb test
  data:
    quoting: csv
    columns:
      group: batch_id
    name: imdb_cad_test
    files:
    - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/test_paired.tsv
      mirror: imdb_cad/test_paired.tsv
      sha256: 9534b20850205c59015b313983cae7afb31c54c04ffcbd19cea7f1bce5011275
      bytes: 907811
      rows: 976
    link: first_in_group
    credit: Kaushik, Hovy and Lipton (2020)
    licence: Apache-2.0
  metrics:
  - accuracy
  - consistency
  slices:
  - role
- name: imdb_contrast
  title: IMDb contrast set
  data:
    quoting: csv
    name: imdb_contrast
    files:
    - url: https://raw.githubusercontent.com/allenai/contrast-sets/e2b87316ba7b30093bc9ffbc340e6550cab79f67/IMDb/data/test_original.tsv
      mirror: imdb_contrast/test_original.tsv
      sha256: 9dc78ddeb5cb6ff6060d24df33a83b6d29f9828994f4b1a5e0086f7e774713bd
      bytes: 452024
      rows: 488
      constants:
        role: seed
      rows_per_group: 1
    - url: https://raw.githubusercontent.com/allenai/contrast-sets/e2b87316ba7b30093bc9ffbc340e6550cab79f67/IMDb/data/test_contrast.tsv
      mirror: imdb_contrast/test_contrast.tsv
      sha256: 3bcb3bd41218b6a5d7bef7fe020a243919f3df0f12f55291b25ef8bbdbe04173
      bytes: 453717
      rows: 488
      constants:
        role: edit
      rows_per_group: 1
    credit: Gardner et al. (2020)
    licence: none named
  metrics:
  - accuracy
  - consistency
  slices:
  - role
data_seed: 0
allow_leakage: false
search: random
trials: 4
seed: 0
grid_seeds:
- 1
- 2
- 3
learning_rates:
- 0.0001
batch_sizes:
- 32
epochs: 3
warmup: 0.1
weight_decay: 0.01
clip_norm: 1.0
max_length: 512
precision: auto
validate_every: 100
patience: 100
selection:
- in_domain
- last
select_on: []
selection_rows: 500
contrasts:
- arm: imdb_cad
  baseline: imdb
- arm: imdb_cad
  baseline: imdb_cad_seed
primary:
  arm: imdb_cad
  baseline: imdb
  suite: amazon
margin: 0.01
margin_r3: 0.02
resamples: 1000
claims: []
sweep: null
quote_examples: true
partial: false
estimator: mean
