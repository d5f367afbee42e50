"""What every reported figure and verdict rests on: the codebook, group sums, gaps and the judge. It needs no torch."""
