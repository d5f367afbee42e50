"""The model of one task: its predictions, its files, and the evidence that it is fair."""
