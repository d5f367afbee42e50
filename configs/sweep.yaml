# wandb sweep configs/sweep.yaml, then the wandb agent command that it prints.
# It names no metric to minimise, since a constant model has the smallest gap. Read val/true_gap beside
# val/balanced_accuracy.
# WandbLogger's default project, where fairmeta dashboard looks. WANDB_PROJECT overrides it for all three.
project: lightning_logs
method: grid
parameters:
  model.max_gap:
    values: [0.02, 0.05, 0.1, 0.2]
  model.inner_lr:
    values: [0.005, 0.02, 0.05]
command:
  - fairmeta
  - fit
  - --config=configs/adult-occupation.yaml
  - --config=configs/wandb.yaml
  - --trainer.max_steps=1000
  - ${args}
