"""FairBatch (Roh, Lee, Whang and Suh, ICLR 2021): close a gap between groups by changing their mix in the batches.

A *cell* is the rows of one label and one group. Arrays over cells are (labels, groups).

One `Controller` turns a `Measurement` of the cells into their shares, by one of the ``rules``. A *driver* measures for
it and applies the shares: by ``sampling`` a loader's rows, by ``weighting`` their gradients, in a meta-learner's
``episodes``, or in ``refits`` of an estimator. The ``levers`` connect a driver to a Trainer's run.
"""
