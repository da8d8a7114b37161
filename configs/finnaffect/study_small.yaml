# The FinnAffect study for a laptop: base-size encoders, spaCy for Trankit, two lexicons, and no language model.
#   pip install spacy && python -m spacy download fi_core_news_sm
#   affectnet prepare finnaffect /path/to/finnaffect --out data/finnaffect/manifest.csv
#   affectnet ablate --config configs/finnaffect/study_small.yaml
data:
  trim_pauses: false  # The paper's features hear the whole clip, at its own level.
  normalize_level: false
  manifest: ${oc.env:FINNAFFECT,data/finnaffect}/manifest.csv
  targets: [valence, arousal]
  derive:
    parse: {class_path: Spacy, init_args: {model: fi_core_news_sm}}
  features:
    words: {class_path: TextEncoder, init_args: {model: FacebookAI/xlm-roberta-base, layer: 8}}
    lexicon:
      class_path: Lexicon
      init_args:
        input: parse
        presets:
          SELF: ${oc.env:FINNAFFECT,data/finnaffect}/lexicons/SELF.tsv
          FEIL: ${oc.env:FINNAFFECT,data/finnaffect}/lexicons/FEIL.tsv
    lingnorm: {class_path: Morphosyntax, init_args: {input: parse}}
    voice: {class_path: SpeechEncoder, init_args: {model: openai/whisper-base, layer: last}}
    egemaps: {class_path: OpenSmile}
study:
  groups:
    text: [words, lexicon, lingnorm]
    audio: [voice, egemaps]
