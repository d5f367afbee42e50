# The PDFM paper's Table II at a small budget, as docs/results.md describes:
# fairmeta compare --config configs/compare/table-2.yaml --data.table adult --out build/paper/adult
methods: all
shots: [5, 10, 15, 20]
seeds: [0, 1, 2]
folds_run: 1
steps: 1000
