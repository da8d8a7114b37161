# The MELD study for a laptop: small encoders, whisper-base, and a spectral gate for Demucs.
#   affectnet prepare meld /path/to/MELD.Raw --out data/meld.csv
#   affectnet layers --config configs/meld/study_small.yaml
data:
  trim_pauses: false  # The paper's features hear the whole clip, at its own level.
  normalize_level: false
  manifest: ../../data/meld.csv
  targets: [emotion]
  allow_shared_audio: true  # The published split stays as it is. The run counts any clips that it repeats.
  derive:
    denoised: {class_path: SpectralGate}
    asr: {class_path: Whisper, init_args: &whisper {model: openai/whisper-base, language: en}}
    asr_denoised: {class_path: Whisper, init_args: {<<: *whisper, input: denoised}}
  features:
    voice: {class_path: SpeechEncoder, init_args: &voice {model: openai/whisper-base}}
    words: {class_path: TextEncoder, init_args: &words {model: FacebookAI/roberta-base, input: asr}}
    voice_denoised: {class_path: SpeechEncoder, init_args: {<<: *voice, input: denoised}}
    words_denoised: {class_path: TextEncoder, init_args: {<<: *words, input: asr_denoised}}
    words_manual: {class_path: TextEncoder, init_args: {<<: *words, input: text}}
study:
  variants:
    denoised: {voice: voice_denoised, words: words_denoised}
    manual: {words: words_manual}
