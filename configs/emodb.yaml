# Berlin EmoDB from the recordings, in five speaker-independent folds.
# First: affectnet prepare emodb /path/to/emodb --out data/emodb.csv
data:
  manifest: ../data/emodb.csv
  targets: [emotion]
  features:
    whisper: {class_path: SpeechEncoder, init_args: {model: openai/whisper-base}}
    egemaps: {class_path: OpenSmile}
