# Needs the extra "wandb". After a fit, fairmeta dashboard creates the workspace for these runs.
trainer:
  logger: WandbLogger
  callbacks:
    - lightning_fairmeta.FairnessReport
