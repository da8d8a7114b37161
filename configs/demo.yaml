# A synthetic corpus: generated tones and sentences, with ratings from a formula. Its scores do not apply to speech.
data:
  manifest: demo/manifest.csv
  targets: [valence, arousal, emotion]
  seeds: 1  # Quicker than the default, which averages five models for each fold.
  trim_pauses: false  # The tones are not speech, and their loudness carries their arousal.
  normalize_level: false
  features:
    voice: {class_path: OpenSmile}
    words: {class_path: TextEncoder, init_args: {model: sentence-transformers/all-MiniLM-L6-v2}}
