# A study whose learner is train.py. It needs scikit-learn, but no pretrained model or network. The
# data is synthetic. Replace each {synthetic: ...} with the path of your own file.
study: tfidf
models:
  - {name: tfidf, command: [python, train.py], files: [train.py]}
arms:
  - name: edited
    train: {synthetic: {kind: augmented, rows: 600}}
    control_pool: {synthetic: {kind: plain, rows: 6000, seed: 1}}
suites:
  - {name: test, data: {synthetic: {kind: plain, rows: 600, seed: 2, shortcut: 0.33}}}
trials: 3
epochs: 10
batch_sizes: [1]
