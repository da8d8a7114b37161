# The model and training of Lahtinen, Mustanoja and Räsänen's FinnAffect study. Layer it over any data config.
model:
  fusion: concatenate
  hidden: tapered
  batch_norm: true
  dropout: 0.3
  standardize: [egemaps, OpenSmile]  # A feature of that name or that class, and no other.
  standardize_targets: false
  loss: ccc
  class_weights: false
  learning_rate: 1.0e-3
  weight_decay: 0.0
  weight_averaging: 1
  select_ratings_by: ccc
  patience: null
  calibrate: false
  clip_ratings: false
data:
  trim_pauses: false  # The paper's features hear the whole clip, at its own level.
  normalize_level: false
  seeds: 1
  folds: 5
  batch_size: 32
trainer:
  max_epochs: 50
