format: 8
packages:
  python: 3.14.8
  affectnet: 0.9.0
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
    model: sentence-transformers/all-MiniLM-L6-v2
    revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
  voice:
    model: openai/whisper-tiny
    revision: 169d4a4341b33bc18d8881c4b69c2e104e1cc0af
notes:
- 'emotion: 23 anger, 25 joy.'
- 'The manifest''s split: 32 train, 8 dev and 8 test rows.'
- 'Rows with the audio of another row but another label or rating: 46.'
- 8 test rows have a text in 'text' that is also in training or validation.
- 'Rows that repeat audio of another split or fold: 45. This leakage inflates the scores.'
- The same audio occurs under different speakers, so the scores may not be speaker-independent.
- No speech was detected in 48 of 48 clips in 'audio', so they are not trimmed.
note_codes:
  split_rule:
  - 1
  conflicting_labels:
  - 2
  repeated_texts:
  - 3
  shared_audio:
  - 4
  speaker_overlap:
  - 5
speakers: The same audio occurs under different speakers, so the scores may not be speaker-independent.
classes:
  emotion:
  - anger
  - joy
word_error_rates: {}
languages: {}
outlier_limited:
- a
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
  words:
    kind: TextEncoder
    depth: 1
    width: 384
  voice:
    kind: SpeechEncoder
    depth: 1
    width: 384
trainable_layers: {}
heard:
- voice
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
split_fingerprint: e09023b4e7366fd374edda987a6b6a2481f182d8ffb7c0aa86da60716ccb12f4
batch_sizes:
  valence: 32
  emotion: 32
decay_epochs:
- 80
logs:
- version_0
best_epochs:
  valence:
  - 3
  emotion:
  - 3
