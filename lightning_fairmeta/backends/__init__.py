"""Ways to run the maths of `functional.primal_dual`. All give the same numbers."""
