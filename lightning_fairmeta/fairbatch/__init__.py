"""FairBatch (Roh, Lee, Whang and Suh, ICLR 2021): close a gap between groups by changing their mix in the batches.

A *cell* is the rows of one label and one group. Arrays over cells are (labels, groups).

One `Controller` turns a `Measurement` of the cells into their shares, by one of the ``rules``. Three drivers measure
for it and draw what it asks for: ``batches`` of a loader, ``episodes`` of a meta-learner, ``refits`` of an estimator.
"""
