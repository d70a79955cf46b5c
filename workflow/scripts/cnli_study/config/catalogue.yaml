# The built-in arms, suites and corpora. A study file can define equivalent entries inline.
# `rows` is the number of labelled rows, and `mirror` is a file's path in a mirror directory.
# A corpus's `task` is the task that it is intended for. The default is nli.

arms:
  snli:
    title: SNLI
    pool: snli_train
    size: 8330
    exclude: [snli_dev, cnli_dev, cnli_test]
    validation: snli_dev
    validation_rows: 1000
  snli_published:
    title: SNLI (published)
    # snlisub2 is omitted because it is identical to snlisub1.
    train: [snlisub0, snlisub1, snlisub3, snlisub4]
    validation: snli_dev
    validation_rows: 1000
  cnli:
    title: CNLI
    train: cnli_train
    validation: cnli_dev
  cnli_seed:
    title: CNLI seeds
    train: cnli_train
    validation: cnli_dev
    subset: seeds
  imdb:
    title: IMDb
    pool: imdb_train
    size: 3414
    draws: per_trial
    # The original of every revised review is in this pool, and none exceeds the length limit.
    exclude: [imdb_cad_train, imdb_cad_dev, imdb_cad_test, imdb_contrast]
    max_words: 330
    validation_rows: 490
  imdb_cad:
    title: Revised IMDb
    train: imdb_cad_train
    validation: imdb_cad_dev
  imdb_cad_seed:
    title: Revised IMDb's seeds
    train: imdb_cad_train
    validation: imdb_cad_dev
    subset: seeds

suites:
  mnli:
    title: MNLI
    data: mnli_dev
    slices: [section, genre]
  stress:
    title: Stress tests
    data: stress_pooled
    slices: [category]
    figure: figure2a
  stress_rebuilt:
    title: Stress tests (rebuilt)
    data: stress_released
    perturb: mnli_dev
    slices: [category]
    figure: figure2a
  glue_diagnostic:
    title: GLUE diagnostics
    data: glue_diagnostic
    metrics: [r3]
    slices: [lexical_semantics, predicate_argument_structure, logic, knowledge]
    figure: figure2b
  hans:
    title: HANS
    data: hans
    slices: [label, heuristic+label]
    # The overall score is omitted because a constant prediction scores 50%.
    overall: false
  cnli_test:
    title: CNLI test
    data: cnli_test
    metrics: [accuracy, consistency]
    slices: [part]
  anli:
    title: ANLI
    data: anli_dev
    slices: [round]
  amazon:
    title: Amazon
    data: amazon_test
  yelp:
    title: Yelp
    data: yelp_test
    # Macro F1 is included because 75% of the reviews are positive.
    metrics: [accuracy, macro_f1]
  semeval:
    title: SemEval tweets
    data: semeval_tweets
  sst2:
    title: SST-2
    data: sst2_test
  imdb_cad_test:
    title: Revised IMDb test
    data: imdb_cad_test
    metrics: [accuracy, consistency]
    slices: [role]
  imdb_contrast:
    title: IMDb contrast set
    data: imdb_contrast
    metrics: [accuracy, consistency]
    slices: [role]

corpora:
  cnli_train:
    <<: &cnli
      credit: Kaushik, Hovy and Lipton (2020)
      licence: Apache-2.0; derived from SNLI, so CC BY-SA 4.0 probably applies too
      quoting: csv
    files:
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/original/train.tsv
        mirror: cnli/original/train.tsv
        sha256: 016b1657b1c0eb89e163aa194e5e2da6ca890fd6e97ee42c33de914e7e0a7ce6
        bytes: 196249
        rows: 1666
        rows_per_group: 1
        constants: {part: original, role: seed}
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_premise/train.tsv
        mirror: cnli/revised_premise/train.tsv
        sha256: 8d5875ce955c7f0f6a6e631c19feb2ca2cfdeb73042c8f507debcf0eb4e5947d
        bytes: 401674
        rows: 3332
        rows_per_group: 2
        constants: {part: revised_premise, role: edit, edited_side: premise}
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_hypothesis/train.tsv
        mirror: cnli/revised_hypothesis/train.tsv
        sha256: f2ce2d504263308d316b8c7cc17a101291f2aba11fcd55cf402299172508821b
        bytes: 391765
        rows: 3332
        rows_per_group: 2
        constants: {part: revised_hypothesis, role: edit, edited_side: hypothesis}
  cnli_dev:
    <<: *cnli
    files:
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/original/dev.tsv
        mirror: cnli/original/dev.tsv
        sha256: 27ef042f87b7181c79609b56734caed8fb9c09ba2627d0fe876f7248141fdff7
        bytes: 24322
        rows: 200
        rows_per_group: 1
        constants: {part: original, role: seed}
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_premise/dev.tsv
        mirror: cnli/revised_premise/dev.tsv
        sha256: 71574ca354961e571c6d7008cbe1eabcc1c1e955a926db6d11a1cb9657cf5033
        bytes: 50472
        rows: 400
        rows_per_group: 2
        constants: {part: revised_premise, role: edit, edited_side: premise}
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_hypothesis/dev.tsv
        mirror: cnli/revised_hypothesis/dev.tsv
        sha256: 9111cba776aa125900e8c2bae73db86540398d735cfcf7f9f15d49bb5ec20d31
        bytes: 48873
        rows: 400
        rows_per_group: 2
        constants: {part: revised_hypothesis, role: edit, edited_side: hypothesis}
  cnli_test:
    <<: *cnli
    files:
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/original/test.tsv
        mirror: cnli/original/test.tsv
        sha256: 07154b31ea7cf1bb0ac33e37bec143b928edbf2c964a73988973e5c0fe039b07
        bytes: 49514
        rows: 400
        rows_per_group: 1
        constants: {part: original, role: seed}
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_premise/test.tsv
        mirror: cnli/revised_premise/test.tsv
        sha256: 808f4689dcfe71da62bc9395260fe45dd6f3771f0d867783dff913cb8d2fe7aa
        bytes: 101221
        rows: 800
        rows_per_group: 2
        constants: {part: revised_premise, role: edit, edited_side: premise}
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/NLI/revised_hypothesis/test.tsv
        mirror: cnli/revised_hypothesis/test.tsv
        sha256: eff28a3c8c4a99150a81b36ad1c4840a9ea91ad0f488e514b1c143d12a4032b5
        bytes: 98865
        rows: 800
        rows_per_group: 2
        constants: {part: revised_hypothesis, role: edit, edited_side: hypothesis}
  snli_train:
    <<: &snli
      credit: Bowman, Angeli, Potts and Manning (2015)
      licence: CC BY-SA 4.0
    files:
      - archive: &snli_zip
          url: https://nlp.stanford.edu/projects/snli/snli_1.0.zip
          sha256: afb3d70a5af5d8de0d9d81e2637e0fb8c22d1235c2749d83125ca43dab0dbd3e
          bytes: 94550081
        member: snli_1.0/snli_1.0_train.jsonl
        mirror: snli/snli_1.0_train.jsonl
        rows: 549367
        sha256: ee95dfbc57800f7b1f62b7602ad2b176c2b983210435a49238e660324a01e963
        bytes: 487457790
        hub: stanfordnlp/snli@cdb5c3d5eed6ead6e5a341c8e56e669bb666725b
        split: train
  snli_dev:
    <<: *snli
    files:
      - archive: *snli_zip
        member: snli_1.0/snli_1.0_dev.jsonl
        mirror: snli/snli_1.0_dev.jsonl
        sha256: 9c03faff70182ef086ebfeed2cffbabb5fcc6a84a8b3314decbbb5b01f07f4bf
        bytes: 9745714
        rows: 9842
        hub: stanfordnlp/snli@cdb5c3d5eed6ead6e5a341c8e56e669bb666725b
        split: validation
  snli_test:
    <<: *snli
    files:
      - archive: *snli_zip
        member: snli_1.0/snli_1.0_test.jsonl
        mirror: snli/snli_1.0_test.jsonl
        sha256: 1147550151ca8b16ddb31d8dc0e739a670a65f7c3e64aac5951eaeff103fb220
        bytes: 9730457
        rows: 9824
        hub: stanfordnlp/snli@cdb5c3d5eed6ead6e5a341c8e56e669bb666725b
        split: test
  snlisub0:
    <<: &published
      credit: SNLI, as subsampled by Huang, Liu and Bowman (2020)
      licence: MIT; the text is SNLI's, CC BY-SA 4.0
    files:
      - &snlisub0
        url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/snlisub0/train.jsonl
        mirror: snli_published/snlisub0/train.jsonl
        sha256: 665afb189079d2c424f5fef98f7392b36632f027594db807202109803e20efaa
        bytes: 1382273
        rows: 8329
  snlisub1:
    <<: *published
    files:
      - &snlisub1
        url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/snlisub1/train.jsonl
        mirror: snli_published/snlisub1/train.jsonl
        sha256: f416184324cd1a31ce95917c942a57701b7462a37af62d0d70ee880b888aa52b
        bytes: 1394803
        rows: 8315
  snlisub2:
    <<: *published
    files:
      - url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/snlisub2/train.jsonl
        mirror: snli_published/snlisub2/train.jsonl
        sha256: f416184324cd1a31ce95917c942a57701b7462a37af62d0d70ee880b888aa52b
        bytes: 1394803
        rows: 8315
  snlisub3:
    <<: *published
    files:
      - &snlisub3
        url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/snlisub3/train.jsonl
        mirror: snli_published/snlisub3/train.jsonl
        sha256: 58b15a0184b2e27431a41281c076689845af7f7a04a593c9b7e5d8339c4d909a
        bytes: 1386040
        rows: 8316
  snlisub4:
    <<: *published
    files:
      - &snlisub4
        url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/snlisub4/train.jsonl
        mirror: snli_published/snlisub4/train.jsonl
        sha256: 4d99827bef638f7d49530f6e8a8972cf482366e9697651e35a6fdb3addda562f
        bytes: 1387285
        rows: 8316
  snli_published_union:
    <<: *published
    distinct: true
    files: [*snlisub0, *snlisub1, *snlisub3, *snlisub4]
  mnli_dev:
    credit: Williams, Nangia and Bowman (2018)
    licence: mixed open licences
    extra: {genre: genre}
    files:
      - archive: &mnli_zip
          url: https://cims.nyu.edu/~sbowman/multinli/multinli_1.0.zip
          sha256: 049f507b9e36b1fcb756cfd5aeb3b7a0cfcb84bf023793652987f7e7e0957822
          bytes: 226850426
        member: multinli_1.0/multinli_1.0_dev_matched.jsonl
        mirror: mnli/multinli_1.0_dev_matched.jsonl
        sha256: 9db14e02591c51b7c0401802382f01602ce97c21697a68a263f8c4b5958229a6
        bytes: 12925073
        rows: 9815
        hub: nyu-mll/multi_nli@da70db2af9d09693783c3320c4249840212ee221
        split: validation_matched
        constants: {section: matched}
      - archive: *mnli_zip
        member: multinli_1.0/multinli_1.0_dev_mismatched.jsonl
        mirror: mnli/multinli_1.0_dev_mismatched.jsonl
        sha256: 65f3a993919f6a26f1468145a7ea2a7d8f5da175f1fee93a14315ba4fda0fd0e
        bytes: 13460535
        rows: 9832
        hub: nyu-mll/multi_nli@da70db2af9d09693783c3320c4249840212ee221
        split: validation_mismatched
        constants: {section: mismatched}
  stress_pooled:
    credit: Naik et al. (2018), as pooled by Huang, Liu and Bowman (2020)
    licence: MIT for the pooled file; the release names none
    extra: {category: stress}
    files:
      - url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/val/stress/cnli.jsonl
        mirror: stress/cnli.jsonl
        git_blob: 993263fcb575fb54c41411c87601023cb0ab8fce
  stress_released:
    credit: Naik et al. (2018)
    licence: none named; fetched from a third party's copy in a GPL-3.0 repository
    # The antonym files' integer `label` is stale.
    columns: {label: gold_label}
    files:
      - url: https://raw.githubusercontent.com/shashiniyer/adversarial_nli_gpt2/09a39315ccab76ded245f33d6aeb395e2830089c/raw_data/Stress%20Tests/Antonym/multinli_0.9_antonym_matched.jsonl
        mirror: stress/multinli_0.9_antonym_matched.jsonl
        sha256: 452f6c447f1775e693499e0916fe27163548a9b0f830373013d47e986ab42d62
        bytes: 2420507
        rows: 1561
        constants: {category: antonym}
      - url: https://raw.githubusercontent.com/shashiniyer/adversarial_nli_gpt2/09a39315ccab76ded245f33d6aeb395e2830089c/raw_data/Stress%20Tests/Antonym/multinli_0.9_antonym_mismatched.jsonl
        mirror: stress/multinli_0.9_antonym_mismatched.jsonl
        sha256: dc59119c588ddf1df435f1efb0559a640b2ebf7fb56c55c9e991b48500418ef5
        bytes: 2901957
        rows: 1734
        constants: {category: antonym}
      - url: https://raw.githubusercontent.com/shashiniyer/adversarial_nli_gpt2/09a39315ccab76ded245f33d6aeb395e2830089c/raw_data/Stress%20Tests/Numerical_Reasoning/multinli_0.9_quant_hard.jsonl
        mirror: stress/multinli_0.9_quant_hard.jsonl
        sha256: 6d26f8f192a8c94a1e7ec9ecd1cdc3426cc1e3e65a86885b4df6bd2e45a9a539
        bytes: 3880560
        rows: 7596
        constants: {category: numerical_reasoning}
  glue_diagnostic:
    credit: Wang et al. (2019)
    licence: MIT for this copy
    flags:
      lexical_semantics: Lexical_Semantics
      predicate_argument_structure: Predicate-Argument_Structure
      logic: Logic
      knowledge: Knowledge_&_Commonsense
    files:
      - url: https://raw.githubusercontent.com/nyu-mll/CNLI-generalization/5c6d4df5f6a7e58d23c6db1a9dbc50eb9bcfda2b/data/preprocessed/data/val/glue_diagnostic/cnli.jsonl
        mirror: glue_diagnostic/cnli.jsonl
        sha256: c674f467ff61b2f6d4d5dd18ea5a46c4f26924a493b903f9d53abea7e9c6add5
        bytes: 416702
        rows: 1104
  hans:
    credit: McCoy, Pavlick and Linzen (2019)
    licence: MIT
    quoting: none
    extra: {heuristic: heuristic}
    files:
      - url: https://raw.githubusercontent.com/tommccoy1/hans/7299f6f657089ce06a0f98e7e81f8d0f5b7741ce/heuristics_evaluation_set.txt
        mirror: hans/heuristics_evaluation_set.txt
        sha256: c55b62feef9913070e88f38938dc2492018c945ac81f70139346472494124e79
        bytes: 15462062
        rows: 30000
  anli_dev:
    credit: Nie et al. (2020)
    licence: CC BY-NC 4.0
    columns: {premise: context}
    # The archive's checksum pins the download. Each file's `sha256` verifies only a mirror's copy.
    files:
      - archive: &anli_zip
          url: https://dl.fbaipublicfiles.com/anli/anli_v1.0.zip
          sha256: e5c058f2bb4e6190b0651badca2c590e45db95248f8b28cde674615ee40820bf
          bytes: 18708061
        member: anli_v1.0/R1/dev.jsonl
        mirror: anli/R1/dev.jsonl
        sha256: 4d6a01499b91046be7aa9daf1d1e716261b0c08698962b23389477c8400064e2
        bytes: 705417
        rows: 1000
        constants: {round: r1}
      - archive: *anli_zip
        member: anli_v1.0/R2/dev.jsonl
        mirror: anli/R2/dev.jsonl
        sha256: 7b90cd9c9cb7d8ff12bc31257a56bf219718704c5798faf3b295b9e94b14b889
        bytes: 687335
        rows: 1000
        constants: {round: r2}
      - archive: *anli_zip
        member: anli_v1.0/R3/dev.jsonl
        mirror: anli/R3/dev.jsonl
        sha256: 42eca71392a3c90ee0dc83bb2cedb45165279f903a9c706bf11337be11c469bd
        bytes: 814872
        rows: 1200
        constants: {round: r3}
  imdb_cad_train:
    <<: &imdb_cad
      task: sentiment
      credit: Kaushik, Hovy and Lipton (2020)
      licence: Apache-2.0
      quoting: csv
      columns: {group: batch_id}
      link: first_in_group
    files:
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/train_paired.tsv
        mirror: imdb_cad/train_paired.tsv
        sha256: 7ac50ca3d70890f80e11ee59955cdbfc43f26b5078d0603717817ab224d2af18
        bytes: 3179425
        rows: 3414
  imdb_cad_dev:
    <<: *imdb_cad
    files:
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/dev_paired.tsv
        mirror: imdb_cad/dev_paired.tsv
        sha256: 4c2d8a70cbce23eba27fb1f0bb5043cf044811912435cf8d10c3ea6fc7a51363
        bytes: 466175
        rows: 490
  imdb_cad_test:
    <<: *imdb_cad
    files:
      - url: https://raw.githubusercontent.com/acmi-lab/counterfactually-augmented-data/6f232a1d2a11462a30ce08fb4825b734ab30828e/sentiment/combined/paired/test_paired.tsv
        mirror: imdb_cad/test_paired.tsv
        sha256: 9534b20850205c59015b313983cae7afb31c54c04ffcbd19cea7f1bce5011275
        bytes: 907811
        rows: 976
  imdb_contrast:
    task: sentiment
    credit: Gardner et al. (2020)
    licence: none named
    quoting: csv
    files:
      - url: https://raw.githubusercontent.com/allenai/contrast-sets/e2b87316ba7b30093bc9ffbc340e6550cab79f67/IMDb/data/test_original.tsv
        mirror: imdb_contrast/test_original.tsv
        sha256: 9dc78ddeb5cb6ff6060d24df33a83b6d29f9828994f4b1a5e0086f7e774713bd
        bytes: 452024
        rows: 488
        rows_per_group: 1
        constants: {role: seed}
      - url: https://raw.githubusercontent.com/allenai/contrast-sets/e2b87316ba7b30093bc9ffbc340e6550cab79f67/IMDb/data/test_contrast.tsv
        mirror: imdb_contrast/test_contrast.tsv
        sha256: 3bcb3bd41218b6a5d7bef7fe020a243919f3df0f12f55291b25ef8bbdbe04173
        bytes: 453717
        rows: 488
        rows_per_group: 1
        constants: {role: edit}
  imdb_train:
    task: sentiment
    credit: Maas et al. (2011)
    licence: none named
    labels: {0: negative, 1: positive}
    distinct: true
    # Row order may differ between a mirror and the Hub. `sha256` verifies only the mirror's copy.
    sort: true
    files:
      - hub: stanfordnlp/imdb@e6281661ce1c48d982bc483cf8a173c1bbeb5d31
        split: train
        mirror: imdb/train.parquet
        sha256: a37ec9825a2656aa612eaab57cdc4d735c2936c8d46352d6521bf904cbbe6dfb
        bytes: 33503654
        rows: 25000
  amazon_test:
    task: sentiment
    credit: Keung et al. (2020)
    licence: >-
      academic research only, under the terms of the Multilingual Amazon Reviews Corpus; fetched
      from a third party's copy
    quoting: csv
    labels: {0: negative, 1: negative, 2: unlabelled, 3: positive, 4: positive}
    # A title that states the star rating leaks the label.
    skip: ^(One|Two|Three|Four|Five) Stars?\b
    files:
      - url: https://raw.githubusercontent.com/infamous001/DATA-MOE-CARTOGRAPHY/41d2f83172ca321404f38484ba7e1352c93b7100/data/amazon/test.csv
        mirror: amazon/test.csv
        sha256: 7e584a77766aa19bde9b5261a21a5c0a18af0eb8aaf3a7bd6712026db150724c
        bytes: 1177719
        rows: 4000
  yelp_test:
    task: sentiment
    credit: Yelp reviews, in the copy of Xie et al. (2024)
    licence: Apache-2.0 for the repository; the text is Yelp's
    quoting: csv
    columns: {label: label2}
    labels:
      "Review Stars: 1.0": negative
      "Review Stars: 2.0": negative
      "Review Stars: 3.0": unlabelled
      "Review Stars: 4.0": positive
      "Review Stars: 5.0": positive
    files:
      - url: https://raw.githubusercontent.com/AI-secure/aug-pe/a3f292f6fec7427b6a6e6d982b83b68c1f0a86d5/data/yelp/test.csv
        mirror: yelp/test.csv
        sha256: 8ec4a7352b5b54e68ebcb1d041ea45deda04e6f2d1d41bbb1eb24c5db3b4b0cf
        bytes: 3042046
        rows: 4455
  semeval_tweets:
    task: sentiment
    credit: SemEval tweets, in the copy of De Raedt et al. (2022)
    licence: none named; fetched from a third party's copy
    files:
      - url: https://raw.githubusercontent.com/maarten-deraedt/EMNLP2022-robustifying-sentiment-classification/cfac31f85626966bf9cb531a92ffe3f4835c1adf/datasets/OOD/semeval_balanced.tsv
        mirror: semeval/semeval_balanced.tsv
        sha256: fa3d67c90473333320a69f19d6786693db7c0ad8b61f28b5051fde90fff74e22
        bytes: 814941
        rows: 6462
  sst2_test:
    task: sentiment
    credit: Socher et al. (2013)
    licence: none named; fetched from a third party's copy
    quoting: none
    delimiter: tab
    columns: {text: 1, label: 2}
    labels: {0: negative, 1: positive}
    files:
      - url: https://raw.githubusercontent.com/clairett/pytorch-sentiment-classification/457ffd83de90a9d6d472d8ffc31bbffe40a8b236/data/SST2/test.tsv
        mirror: sst2/test.tsv
        sha256: 831169c7e2e429d6026e1bdbb542f33b636e3e596caad9602ebc953c205928b7
        bytes: 188749
        rows: 1821
