format: 7
packages:
  python: 3.14.8
  affectnet: 0.7.0
  torch: 2.16.0
  lightning: 2.6.6
  transformers: 5.27.1
  opensmile: 2.6.0
  av: 19.2.0
  numpy: 2.6.0
  pandas: 3.1.2
  scikit-learn: 1.10.0
command: fit
backend: stacked
models:
  words:
    model: models/bert
    revision: 3642ca83a878d7ad99bd8cb9a7487d16dbd604b0c1644b6b6ddf48a6ca18b482
notes:
- 24 rows in 3 folds (by groups of speakers who share dialogues), each held out in turn; validation is from the rest.
- 3 test rows have a text in 'text' that is also in training or validation.
- 'None of the 6 test speakers is in training or validation: the scores are speaker-independent.'
note_codes:
  split_rule:
  - 0
  repeated_texts:
  - 1
  speaker_independent:
  - 2
speakers: 'None of the 6 test speakers is in training or validation: the scores are speaker-independent.'
classes: {}
word_error_rates: {}
languages: {}
outlier_limited: []
steps: []
texts:
- text
report: false
seeds: 1
batch_size: 32
features:
  words:
    kind: TextEncoder
    depth: 1
    width: 8
trainable_layers:
  words: 2
heard: []
transcribed: []
augmented: []
within_speakers: []
method_settings:
  max_pause_seconds: 0.512
  speech_level_dbfs: -26.02
  augmentation_probability: 0.5
  speaker_normalized_fraction: 0.875
  max_rank_normalized_width: 256
  scaled_value_clip: 3.0
  layer_weighting: ridge
  modality_weight_split: val
  label_smoothing: 0.2
  default_max_epochs: 100
  lora_rank: 16
  tuning_warmup_fraction: 0.1
  tuning_head_rate_factor: 0.3
  tuning_max_gradient_norm: 1.0
split_fingerprint: 956a0e0f3a70306039d52fd475473151b7407c850a6f544577b72a6f07ce23bd
batch_sizes:
  valence: 8
decay_epochs:
- 80
logs:
- version_0
