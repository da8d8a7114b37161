# Words against voice on Berlin EmoDB, from the recordings alone, clean and denoised. Its ten sentences say nothing of
# the emotion, so the words must add next to nothing.
#   affectnet prepare emodb /path/to/emodb --out data/emodb.csv
#   affectnet ablate --config configs/emodb_words_and_voice.yaml
data:
  manifest: ../data/emodb.csv
  targets: [emotion]
  seeds: 1
  derive:
    denoised: {class_path: SpectralGate}
    asr: {class_path: Whisper, init_args: &whisper {model: openai/whisper-small, language: de}}
    asr_denoised: {class_path: Whisper, init_args: {<<: *whisper, input: denoised}}
  features:
    voice: {class_path: SpeechEncoder, init_args: &voice {model: openai/whisper-base}}
    egemaps: {class_path: OpenSmile}
    words: {class_path: TextEncoder, init_args: &words {model: FacebookAI/xlm-roberta-base, input: asr}}
    voice_denoised: {class_path: SpeechEncoder, init_args: {<<: *voice, input: denoised}}
    egemaps_denoised: {class_path: OpenSmile, init_args: {input: denoised}}
    words_denoised: {class_path: TextEncoder, init_args: {<<: *words, input: asr_denoised}}
model:
  select_classes_by: uar
study:
  variants:
    denoised: {voice: voice_denoised, egemaps: egemaps_denoised, words: words_denoised}
