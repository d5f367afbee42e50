"""From a file or a DataFrame to cells, and from cells to numbers and dates. Nothing here imports torch."""
