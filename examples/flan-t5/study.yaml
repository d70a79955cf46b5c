# A text generation study whose learner is train.py, which downloads google/flan-t5-small. The three
# data files were generated from templates, and are only large enough for a demonstration.
study: flan_t5
task: {inputs: [passage, question], target: answer}
models:
  - {name: flan_t5, command: [python, train.py], files: [train.py], gpu: true}
arms:
  - {name: edited, train: edited.csv}
  - {name: plain, pool: pool.csv, size: edited}
suites:
  - {name: test, data: test.csv}
trials: 3
epochs: 1
learning_rates: [5e-4]
batch_sizes: [8]
margin: 0.05
