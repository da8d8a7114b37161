# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: EndToEndModel
  pooling: attentive
  fusion: cross_attention
  lora_rank: 0
  epochs: auto
  learning_rate: 0.002
  encoder_learning_rate: 0.02
  augment: auto
  balance: []
  frozen_weight: 0.5
  init_from: null
  max_seconds: 15.0
  projection_width: 2
  modality_weights: true
  hidden: []
  head: linear
  dropout: 0.2
  input_dropout: 0.2
  loss: ccc
  target_weights: {}
  class_weights: 0.25
  label_smoothing: 0.1
  weight_decay: 0.01
  select_ratings_by: ccc
  select_classes_by: wf1
  calibrate: true
  clip_ratings: true
  metrics: {}
  optimizer: null
  lr_scheduler: null
data:
  manifest: /tmp/fine_tuned/manifest.csv
  targets:
  - valence
  - emotion
  features:
    a:
      class_path: affectnet.features.Columns
      init_args:
        names:
        - a
    voice:
      class_path: affectnet.features.SpeechEncoder
      init_args:
        model: /tmp/fine_tuned/models/wav2vec2
        layer: all
        input: audio
        full_window: false
        precision: auto
        revision: null
        gates: true
        pooling: mean_std
        trainable_layers: 2
        max_frames_gb: 20.0
    words:
      class_path: affectnet.features.TextEncoder
      init_args:
        model: /tmp/fine_tuned/models/bert
        layer: 2
        input: text
        max_tokens: 512
        precision: auto
        revision: null
        trainable_layers: 2
        max_frames_gb: 20.0
        context_turns: 2
    context:
      class_path: affectnet.features.Context
      init_args:
        of: words
        half_lives:
        - 2
        future: false
  derive: {}
  folds: 3
  seeds: 1
  batch_size: auto
  cache_dir: /tmp/fine_tuned/cache
  on_the_fly: false
  augment:
    noise: null
    gain: null
    speed: null
    probability: null
    copies: 0
    noise_slope: null
    reverb: null
    reverb_level:
    - -10.0
    - 5.0
    telephone: null
    equalization: null
    frequency_mask: null
    time_mask: null
  skip_bad_rows: false
  raters: {}
  columns: {}
  sheet: null
  channel: null
  missing_values: []
  real_values: []
  allow_shared_audio: false
  trusted_columns: []
  audio_root: null
  trim_pauses: false
  normalize_level: true
  audio_path: null
  speaker_pattern: null
  where: {}
  relabel: {}
  other_labels: error
  scales: {}
  ratings: null
  soft_labels: false
  center: speaker
  within_speakers: auto
  train_fraction: 1.0
  votes: {}
  inputs: null
  vad: hybrid
study:
  subsets: all
  groups: {}
  variants: {}
  across: corpus
  vary: {}
  samples: null
