format: 8
packages:
  python: 3.14.8
  affectnet: 0.8.0
  torch: 2.16.0
  lightning: 2.6.6
  transformers: 5.27.1
  opensmile: 2.6.0
  av: 19.2.0
  numpy: 2.6.0
  pandas: 3.1.2
  scikit-learn: 1.10.0
command: fit
backend: end_to_end
models:
  words:
    model: models/bert
    revision: 3642ca83a878d7ad99bd8cb9a7487d16dbd604b0c1644b6b6ddf48a6ca18b482
notes:
- 3 dialogues, of 8 to 8 turns.
- 24 rows in 3 folds (by groups of speakers who share dialogues), each held out in turn; validation is from the rest.
- 3 test rows have a text in 'text' that is also in training or validation.
- 'None of the 6 test speakers is in training or validation: the scores are speaker-independent.'
note_codes:
  split_rule:
  - 1
  repeated_texts:
  - 2
  speaker_independent:
  - 3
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
batch_size: 16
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
split_fingerprint: 956a0e0f3a70306039d52fd475473151b7407c850a6f544577b72a6f07ce23bd
batch_sizes:
  valence: 8
decay_epochs: []
end_to_end:
  encoders:
    words:
      trainable_blocks: 2
      frozen_blocks: 0
      layers: 1
      learning_rate: 0.02
      window_seconds: null
  frame_tables: []
  epochs:
  - 3
  augmentation: null
  masks_classes: false
  frozen_branch:
    dropout: 0.5
    input_dropout: 0.3
    learning_rate: 0.005
    batch_size_factor: 4
  warmup_fraction: 0.1
  max_gradient_norm: 1.0
  cross_attention:
    width: 256
    heads: 4
  table_convolution:
    width: 128
    kernel_size: 5
logs:
- version_0
