"""From the columns of a table to the inputs of a model: their roles, their checks, and their encoding."""
