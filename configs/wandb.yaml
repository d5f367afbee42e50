# Needs the extra "wandb". fairmeta dashboard --entity YOU creates the workspace for these runs.
trainer:
  logger: WandbLogger
  callbacks:
    - lightning_fairmeta.FairnessReport
