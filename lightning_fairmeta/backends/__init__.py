"""Ways to run the inner loop. All give the same numbers."""
