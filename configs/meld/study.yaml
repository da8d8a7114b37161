# The whole MELD study: every layer of three speech and four text encoders, on clean and denoised audio. It needs a GPU.
# The paper does not name the checkpoints of emotion, xlmr and deberta; these have its 24 layers. See docs/tutorials/meld.md.
#   affectnet prepare meld /path/to/MELD.Raw --out data/meld.csv
#   affectnet layers --config configs/meld/study.yaml --config configs/protocols/meld.yaml
data:
  trim_pauses: false  # The paper's features hear the whole clip, at its own level.
  normalize_level: false
  manifest: ../../data/meld.csv
  targets: [emotion]
  allow_shared_audio: true  # The published split stays as it is. The run counts any clips that it repeats.
  derive:
    denoised: {class_path: Demucs}
    asr: {class_path: Whisper, init_args: &whisper {model: openai/whisper-large-v3, language: en, full_window: true}}
    asr_denoised: {class_path: Whisper, init_args: {<<: *whisper, input: denoised}}
  features:
    xlsr: {class_path: SpeechEncoder, init_args: &xlsr {model: facebook/wav2vec2-xls-r-2b}}
    w2vbert: {class_path: SpeechEncoder, init_args: &w2vbert {model: facebook/w2v-bert-2.0}}
    emotion:
      class_path: SpeechEncoder
      init_args: &emotion {model: ehcalabres/wav2vec2-lg-xlsr-en-speech-emotion-recognition}
    bert_base: {class_path: TextEncoder, init_args: &bert_base {model: google-bert/bert-base-uncased, input: asr}}
    bert_large: {class_path: TextEncoder, init_args: &bert_large {model: google-bert/bert-large-uncased, input: asr}}
    xlmr: {class_path: TextEncoder, init_args: &xlmr {model: FacebookAI/xlm-roberta-large, input: asr}}
    deberta: {class_path: TextEncoder, init_args: &deberta {model: microsoft/deberta-v3-large, input: asr}}

    xlsr_denoised: {class_path: SpeechEncoder, init_args: {<<: *xlsr, input: denoised}}
    w2vbert_denoised: {class_path: SpeechEncoder, init_args: {<<: *w2vbert, input: denoised}}
    emotion_denoised: {class_path: SpeechEncoder, init_args: {<<: *emotion, input: denoised}}
    bert_base_denoised: {class_path: TextEncoder, init_args: {<<: *bert_base, input: asr_denoised}}
    bert_large_denoised: {class_path: TextEncoder, init_args: {<<: *bert_large, input: asr_denoised}}
    xlmr_denoised: {class_path: TextEncoder, init_args: {<<: *xlmr, input: asr_denoised}}
    deberta_denoised: {class_path: TextEncoder, init_args: {<<: *deberta, input: asr_denoised}}

    deberta_manual: {class_path: TextEncoder, init_args: {<<: *deberta, input: text}}
study:
  variants:
    denoised:
      xlsr: xlsr_denoised
      w2vbert: w2vbert_denoised
      emotion: emotion_denoised
      bert_base: bert_base_denoised
      bert_large: bert_large_denoised
      xlmr: xlmr_denoised
      deberta: deberta_denoised
    manual: {deberta: deberta_manual}
