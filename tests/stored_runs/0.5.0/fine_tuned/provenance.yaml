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
models:
  words:
    model: sentence-transformers/all-MiniLM-L6-v2
    revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
notes:
- 48 rows in 3 speaker-grouped folds, each held out in turn; validation is from the rest.
- 48 test rows have a text in 'text' that is also in training or validation.
- 'None of the 6 test speakers is in training or validation: the figures are speaker-independent.'
speakers: 'None of the 6 test speakers is in training or validation: the figures are speaker-independent.'
classes: {}
word_error_rates: {}
steps: []
texts:
- text
report: false
seeds: 1
batch_size: 32
features:
  words:
    kind: TextEncoder
    depth: 7
    width: 384
trainable_layers:
  words: 1
heard: []
augmented: []
within_speakers: []
batch_sizes:
  valence: 24
decay_epochs:
- 80
split_fingerprint: c25a1d240e3a446a244d2d51247991de6f5c13ead32038cd21a597bcfb785f4b
logs:
- version_0
best_epochs:
  valence:
  - 3
  - 3
  - 3
tuning:
- target: valence
  fold: 1
  repeat: 0
  epoch: 2
  scores:
  - 0.8028564731496114
  - 0.8012160543115078
  - 0.8109632796953853
- target: valence
  fold: 2
  repeat: 0
  epoch: 0
  scores:
  - 0.4191343124300642
  - 0.41127922226119284
  - 0.4068857782715834
- target: valence
  fold: 3
  repeat: 0
  epoch: 1
  scores:
  - 0.27025665457596515
  - 0.30523596572616535
  - 0.29474581387525545
