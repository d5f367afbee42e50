"""Estimators, and a fitted correction that the tests share."""

from functools import cache

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from lightning_fairmeta import TaskCorrection
from tests.helpers import ROLES, sites

FEATURES = ["skill", "proxy", "colour"]


def pipeline(model):
    return make_pipeline(make_column_transformer((OneHotEncoder(), ["colour"]), remainder="passthrough"), model)


def forest(**options):
    return pipeline(RandomForestClassifier(**{"n_estimators": 8, "random_state": 0} | options))


def earlier():
    return sites((150,) * 4)


def later(rows=120, seed=1):
    return sites((rows,) * 2, seed).replace({"site": {"site-0": "north", "site-1": "south"}})


def fit(estimator, table=None, group_aware=True, max_gap=0.05, **options):
    fair = TaskCorrection(estimator=estimator, group_aware=group_aware, max_gap=max_gap)
    return fair.fit(earlier() if table is None else table, **ROLES | {"verbose": False} | options)


@cache
def shared():
    """Return the correction of a forest, and its models of two new sites."""
    fair = fit(forest())
    return fair, fair.adapt_all(later(), verbose=False)


class Spy:
    """No class of scikit-learn. It scores by ``skill``, and keeps the tables that it is given."""

    def fit(self, features, labels):
        self.trained_on = features
        self.labels = labels
        return self

    def decision_function(self, features):
        self.asked = features
        return np.nan_to_num(features["skill"].to_numpy(float))
