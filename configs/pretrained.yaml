# The ready model. `python -m scripts.build_pretrained --corpora DIR` writes these manifests, fits this config,
# calibrates the result and exports it.
data:
  manifest:
    cremad: ../data/pretrained/cremad.csv
    banglaser: ../data/pretrained/banglaser.csv
    emodb: ../data/pretrained/emodb.csv
  targets: {emotion: [anger, disgust, fear, happiness, neutral, sadness, surprise]}
  other_labels: drop
  # The middle layers transfer best to other languages. The upper ones mostly encode the sentence.
  features:
    small_6: {class_path: SpeechEncoder, init_args: {model: openai/whisper-small, layer: 6, precision: int8}}
    small_7: {class_path: SpeechEncoder, init_args: {model: openai/whisper-small, layer: 7, precision: int8}}
  augment:
    copies: 1
    probability: 0.4
    noise: [5, 25]
    noise_slope: [0, 2]
    reverb: [0.2, 0.8]
    telephone: true
    equalization: [-8, 8]
    speed: [0.85, 1.15]
  within_speakers: true
  seeds: 1
model:
  class_path: LinearProbe
  init_args: {penalties: [5], consistency: 3, class_weights: true}
