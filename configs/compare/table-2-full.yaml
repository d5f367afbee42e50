# The same at the paper's full settings: 4,000 steps, ten repeats, and as many rows of each class.
# The methods' other defaults are the paper's already.
methods: all
shots: [5, 10, 15, 20]
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
steps: 4000
grid: [0.001, 0.01, 0.1, 1, 10, 100, 1000]
data:
  tasks_per_batch: 8
  balance_classes: true
