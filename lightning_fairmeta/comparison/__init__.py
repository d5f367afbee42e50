"""Methods against each other and against simple rivals, on tasks that none of them saw."""
