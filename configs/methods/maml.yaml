model:
  class_path: lightning_fairmeta.MAML
