format: 5
packages:
  python: 3.14.8
  affectnet: 0.5.0
  torch: 2.16.0
  lightning: 2.6.6
  transformers: 5.27.1
  opensmile: 2.6.0
  av: 19.2.0
  numpy: 2.6.0
  pandas: 3.1.2
  scikit-learn: 1.10.0
command: fit
models: {}
notes:
- 6 speakers' names occur in several manifests, and are taken for different people.
- 'emotion in north: 25 anger, 23 joy.'
- 'emotion in south: 28 anger, 20 joy.'
- Each corpus's mean is removed from the features. That reads the inputs of the test rows, but not their labels.
- 96 rows in 3 speaker-grouped folds, each held out in turn; validation is from the rest.
- 'None of the 12 test speakers is in training or validation: the figures are speaker-independent.'
speakers: 'None of the 12 test speakers is in training or validation: the figures are speaker-independent.'
classes:
  emotion:
  - anger
  - joy
word_error_rates: {}
steps: []
texts:
- text
report: false
seeds: 1
batch_size: 32
features:
  a:
    kind: Columns
    depth: 1
    width: 1
  b:
    kind: Columns
    depth: 1
    width: 1
trainable_layers: {}
heard: []
augmented: []
within_speakers:
- emotion
batch_sizes:
  valence: 32
  emotion: 32
decay_epochs:
- 80
split_fingerprint: 50564dde536295110f0f8306cc204fe8106b39c26061eb6a5ee402f7df37ecf8
logs:
- version_0
best_epochs:
  valence:
  - 3
  - 3
  - 3
  emotion:
  - 3
  - 3
  - 3
