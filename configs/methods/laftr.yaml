model:
  class_path: lightning_fairmeta.LAFTR
