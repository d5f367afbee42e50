"""Learning a schema from some rows of a table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_fairmeta.core.codebook import key_parts, normalise
from lightning_fairmeta.data.dataset import DatasetFeatures
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.features.checking import warn_of_wild_cells
from lightning_fairmeta.features.columns import spellings_of
from lightning_fairmeta.features.embedder import Embedder
from lightning_fairmeta.features.encoding import Encoder
from lightning_fairmeta.features.profile import Usual
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.features.usual import learn_usual, sample_of
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.processes import in_threads
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.kinds import Kind


def fit_schema(
    table: TaskTable,
    rows: np.ndarray,
    kinds: Mapping[Any, Kind],
    scores: Sequence[ScoreColumn] = (),
    labels: LabelType | None = None,
    embedder: Embedder | None = None,
) -> Schema:
    """Describe a table, learning the encoder, and the labels unless they are given, from some rows alone.

    It encodes the columns of ``kinds``, and after them ``scores``.
    """
    schema = _without_features(table, labels or table.labels.learned_on(table.targets[rows]), scores)
    if table.dataset is not None and embedder:
        return replace(schema, feature_shape=[table.dataset.embeddings(embedder).shape[1]], embedder=embedder)
    if table.dataset is not None:
        return replace(schema, feature_shape=list(DatasetFeatures(table.dataset, table.positions).shape))

    encoder = _fit_encoder(table, rows, kinds, scores)
    read = table.features.read_by(encoder)
    sample = sample_of(rows)
    tasks = table.tasks[sample]

    def learn_column(place: int) -> Usual:
        return learn_usual(encoder.columns[place], read[place].values[sample], tasks)

    usual = in_threads(learn_column, range(len(read)), len(sample) * len(read))
    schema = replace(schema, feature_shape=[encoder.width], encoder=encoder, usual=usual)
    if not table.quiet:
        warn_of_wild_cells(schema, read)
    return schema


def _without_features(table: TaskTable, labels: LabelType, scores: Sequence[ScoreColumn]) -> Schema:
    roles = table.roles
    parts = [part for key in table.groups.keys for part in key_parts(key)]
    spellings = [spelling for name in roles.sensitive for spelling in spellings_of(table.frame[name], parts)]
    missing = {normalise(name): list(map(normalise, codes)) for name, codes in roles.missing.items()}
    no_features = set(map(normalise, [roles.target, *roles.sensitive, *(score.name for score in scores)]))
    return Schema(
        None,
        table.groups.keys,
        table.groups.names,
        list(map(str, roles.sensitive)),
        labels,
        group_spellings=spellings,
        missing={name: codes for name, codes in missing.items() if name in no_features},
    )


def _fit_encoder(
    table: TaskTable, rows: np.ndarray, kinds: Mapping[Any, Kind], scores: Sequence[ScoreColumn]
) -> Encoder:
    features = table.features
    features.check_categories(kinds)
    # A correction that knows the group uses no feature at all.
    if kinds or not scores:
        features.warn_of_identifiers(used=[score.name for score in scores])
    fitted = features.fit_encoder(kinds, rows)
    encoder = Encoder([*fitted.columns, *scores])
    if not encoder.width:
        raise InputError(
            f"No feature is left: the table's columns are {quoted(table.frame.columns)}. "
            "Add columns that describe each row, or shorten drop=."
        )
    advice = "Each category counts as one. Leave out the columns with the most categories, with drop=."
    limits.check_limit(encoder.width, limits.ENCODED_COLUMNS, "encoded columns", advice)
    return encoder
