# A Weights & Biases sweep over the model's keys. From the folder that holds configs/:
#   wandb sweep configs/wandb_sweep.yaml
#   wandb agent ID
# For your own corpus, replace the first config, and the target in the metric's name.
project: affectnet
program: affectnet
command: ["${env}", "${program}", fit, --config, configs/demo.yaml, --config, configs/wandb.yaml, "${args}"]
method: bayes
run_cap: 20
metric:
  name: result/val/valence/ccc_fold_mean  # A validation score. Test rows must choose nothing.
  goal: maximize
parameters:  # Any key of a config.
  model.learning_rate: {distribution: log_uniform_values, min: 3.0e-4, max: 1.0e-2}
  model.dropout: {values: [0.2, 0.35, 0.5]}
  model.hidden: {values: [[], [64], [128, 64]]}
