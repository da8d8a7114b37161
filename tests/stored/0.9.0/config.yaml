data:
  manifest: manifest.csv
  targets:
  - valence
  - emotion
  features:
    a:
      class_path: Columns
      init_args:
        names:
        - a
    words:
      class_path: TextEncoder
      init_args:
        model: sentence-transformers/all-MiniLM-L6-v2
        layer: 1
    voice:
      class_path: SpeechEncoder
      init_args:
        model: openai/whisper-tiny
        layer: 1
  cache_dir: cache
  seeds: 1
  allow_shared_audio: true
model:
  projection_width: 2
trainer:
  max_epochs: 3
