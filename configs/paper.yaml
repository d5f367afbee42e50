# The settings of the PDFM paper. Add a data set: fairmeta fit --config configs/bank.yaml --config configs/paper.yaml
# The model's other defaults are the paper's already.
model:
  class_path: lightning_fairmeta.PDFM
data:
  shots: 10
  tasks_per_batch: 8
  balance_classes: true
trainer:
  max_steps: 4000
