# Tests whether revised IMDb reviews generalise out of domain better than as many ordinary ones.
study: sentiment
task: sentiment
model: cross-encoder/ms-marco-MiniLM-L6-v2@233902d25c440f23af6f7d6e94d2946bac0bee0a
arms:
  - imdb_cad
  # A few reviews above `max_characters` would exceed this model's limit of 512 tokens.
  - {like: imdb, size: imdb_cad, max_characters: 1675}
  - {like: imdb_cad_seed, steps_like: imdb_cad}
suites:
  - {name: amazon, sample: 2000}
  - {name: yelp, sample: 1000}
  - {name: semeval, sample: 1000}
  - {name: sst2, sample: 1000}
  - imdb_cad_test
  - imdb_contrast
trials: 4
estimator: mean
epochs: 3
learning_rates: [1e-4]
batch_sizes: [32]
# No training review is truncated at this length.
max_length: 512
selection: [in_domain, last]
