# MELD's seven emotions from its own transcripts, and from what was said before each.
# First: affectnet prepare meld /path/to/meld --out data/meld.csv
data:
  manifest: ../../data/meld.csv
  targets: [emotion]
  features:
    words: {class_path: TextEncoder, init_args: {model: FacebookAI/roberta-base}}
    before: {class_path: Context, init_args: {of: words}}
