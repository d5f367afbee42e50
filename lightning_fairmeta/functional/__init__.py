"""The maths, in torch alone: episodes, constraints, measures and the inner loop."""
