"""From a file, as it was saved, to a DataFrame of its cells."""
