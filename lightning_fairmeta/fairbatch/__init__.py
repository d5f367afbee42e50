"""FairBatch (Roh, Lee, Whang and Suh, ICLR 2021): close a gap between groups by changing their mix in the batches.

A *cell* is the rows of one label and one group. Arrays over cells are (labels, groups).
"""
