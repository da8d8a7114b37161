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
command: ablate
models: {}
notes:
- 'emotion: 25 anger, 23 joy.'
- 48 rows in 3 speaker-grouped folds, each held out in turn; validation is from the rest.
- 'None of the 6 test speakers is in training or validation: the figures are speaker-independent.'
speakers: 'None of the 6 test speakers is in training or validation: the figures are speaker-independent.'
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
within_speakers: []
batch_sizes:
  valence: 24
  emotion: 24
decay_epochs:
- 80
split_fingerprint: c25a1d240e3a446a244d2d51247991de6f5c13ead32038cd21a597bcfb785f4b
