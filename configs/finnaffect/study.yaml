# The whole FinnAffect study: 127 subsets, two targets, colloquial and standardised transcripts. See docs/tutorials/finnaffect.md.
# It SENDS THE TRANSCRIPTS TO OPENAI, with the key in OPENAI_API_KEY, unless you change the endpoint below.
#   affectnet prepare finnaffect /path/to/finnaffect --out data/finnaffect/manifest.csv
#   affectnet ablate --config configs/finnaffect/study.yaml --config configs/protocols/finnaffect.yaml
data:
  trim_pauses: false  # The paper's features hear the whole clip, at its own level.
  normalize_level: false
  manifest: ${oc.env:FINNAFFECT,data/finnaffect}/manifest.csv
  targets: [valence, arousal]
  raters:
    valence: [valence_a1, valence_a2, valence_a3, valence_a4, valence_a5]
    arousal: [arousal_a1, arousal_a2, arousal_a3, arousal_a4, arousal_a5]
  derive:
    standard:
      class_path: Rewrite
      init_args: {model: gpt-4.1, endpoint: "https://api.openai.com/v1", prompt: standardise, language: Finnish}
    parse: {class_path: Trankit, init_args: {language: finnish}}
    parse_sf: {class_path: Trankit, init_args: {language: finnish, input: standard}}
  features:
    modernbert:
      class_path: TextEncoder
      init_args: &modernbert {model: TurkuNLP/finnish-modernbert-large, layer: last}
    finnsentiment:
      class_path: TextClassifier
      init_args: &finnsentiment {model: fergusq/finbert-finnsentiment}
    lexicon:
      class_path: Lexicon
      init_args:
        input: parse
        presets: &lexicons
          SELF: ${oc.env:FINNAFFECT,data/finnaffect}/lexicons/SELF.tsv
          FEIL: ${oc.env:FINNAFFECT,data/finnaffect}/lexicons/FEIL.tsv
          nouns210: ${oc.env:FINNAFFECT,data/finnaffect}/lexicons/nouns210.xls
          nouns420: ${oc.env:FINNAFFECT,data/finnaffect}/lexicons/nouns420.xls
    lingnorm: {class_path: Morphosyntax, init_args: {input: parse}}
    # Without its gates, as the authors ran it. With gates: true it is the model that its makers trained.
    exhubert: {class_path: SpeechEncoder, init_args: {model: amiriparian/ExHuBERT, layer: last, gates: false}}
    egemaps: {class_path: OpenSmile}
    # Each rating is a feature for the other target only.
    valence: {class_path: Columns, init_args: {names: [valence]}}
    arousal: {class_path: Columns, init_args: {names: [arousal]}}

    modernbert_sf: {class_path: TextEncoder, init_args: {<<: *modernbert, input: standard}}
    finnsentiment_sf: {class_path: TextClassifier, init_args: {<<: *finnsentiment, input: standard}}
    lexicon_sf: {class_path: Lexicon, init_args: {input: parse_sf, presets: *lexicons}}
    lingnorm_sf: {class_path: Morphosyntax, init_args: {input: parse_sf}}
study:
  groups:
    text: [modernbert, finnsentiment, lexicon, lingnorm]
    audio: [exhubert, egemaps]
  variants:
    standardised: {modernbert: modernbert_sf, finnsentiment: finnsentiment_sf, lexicon: lexicon_sf, lingnorm: lingnorm_sf}
