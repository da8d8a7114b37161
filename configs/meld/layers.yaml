# Every layer of two base-size text encoders on MELD.
# First: affectnet prepare meld /path/to/meld --out data/meld.csv
# Then:  affectnet layers --config configs/meld/layers.yaml
data:
  manifest: ../../data/meld.csv
  targets: [emotion]
  seeds: 1
  features:
    roberta: {class_path: TextEncoder, init_args: {model: FacebookAI/roberta-base}}
    bert: {class_path: TextEncoder, init_args: {model: google-bert/bert-base-uncased}}
