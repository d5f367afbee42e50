# pytorch_lightning==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  logger: false
  fast_dev_run: false
  max_steps: 3
  overfit_batches: 0.0
  check_val_every_n_epoch: 1
  enable_model_summary: false
  accumulate_grad_batches: 1
  inference_mode: true
  use_distributed_sampler: true
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: fit-DecisionPDFM
  enable_autolog_hparams: true
model:
  class_path: lightning_fairmeta.DecisionPDFM
  init_args:
    criterion: demographic_parity
    max_gap: 0.02
    group_aware: false
    hidden:
    - 4
    inner_steps: 5
    inner_lr: 0.02
    meta_lr: 0.001
    weight_decay: 0.5
    first_order: false
    backend: auto
    miss_cost: 1.0
    adverse: false
data:
  table: sites.csv
  task: site
  target: outcome
  positive: 'yes'
  sensitive: sex
  target_type: binary
  shots: 10
  tasks_per_batch: 8
  steps_per_epoch: 200
  val_tasks: 0.15
  test_tasks: 0.15
  seed: 0
  balance_classes: false
  min_rows: 4
  unlabelled: 0.0
  max_scored_rows: 1500
