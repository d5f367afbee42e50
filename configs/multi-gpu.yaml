# Every GPU of the machine. Add --trainer.num_nodes for several machines.
# data.tasks_per_batch is for each process, and the step sizes hold for any number of processes.
trainer:
  accelerator: gpu
  devices: -1
  strategy: ddp
