# pytorch_lightning==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  logger: false
  callbacks:
  - class_path: lightning_fairmeta.FairBatch
    init_args:
      criterion: equal_opportunity
      rule: adaptive
      tolerance: 0.005
      alpha: 0.005
      warmup_epochs: 5
      federated: false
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
  default_root_dir: fit-FMAML
  enable_autolog_hparams: true
model:
  class_path: lightning_fairmeta.FMAML
  init_args:
    hidden:
    - 4
    criterion: equal_opportunity
    initial_multiplier: 0.1
    inner_steps: 10
    primal_steps: 1
    inner_lr: 0.01
    meta_lr: 0.001
    first_order: false
    group_aware: false
    backend: auto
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
