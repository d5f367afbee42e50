model:
  class_path: lightning_fairmeta.FMAML
  init_args:
    criterion: equal_opportunity
