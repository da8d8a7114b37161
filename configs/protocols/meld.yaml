# The model and training of "On the Contribution of Lexical Features to Speech Emotion Recognition".
# Layer it over any data config. The paper states three hidden layers, Adam at 3e-5, 500 epochs and weighted F1.
# It does not state the widths or the batch size, and names no normalisation, dropout or class weights.
model:
  fusion: concatenate
  hidden: [256, 128, 64]
  batch_norm: false
  dropout: 0.0
  standardize: []
  class_weights: false
  learning_rate: 3.0e-5
  weight_decay: 0.0
  weight_averaging: 1
  select_classes_by: wf1
  patience: null
  calibrate: false
  clip_ratings: false
data:
  trim_pauses: false  # The paper's features hear the whole clip, at its own level.
  normalize_level: false
  seeds: 1
  batch_size: 64
trainer:
  max_epochs: 500
