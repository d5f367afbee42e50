"""From a table or a data set to batches of episodes."""
