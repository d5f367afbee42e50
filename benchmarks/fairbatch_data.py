"""The tables of the FairBatch benchmark, and its own arithmetic for the gaps."""

import os
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from lightning_fairmeta.datasets.catalogue import BUILT_IN, read_adult


@dataclass(frozen=True)
class Part:
    features: np.ndarray
    targets: np.ndarray
    groups: np.ndarray

    def take(self, rows: np.ndarray) -> "Part":
        return Part(self.features[rows], self.targets[rows], self.groups[rows])


def _encode(tables: list[pd.DataFrame], target: str, positive: str, group: str, hidden: list[str]) -> tuple[Part, Part]:
    inputs = [table.drop(columns=[target, *hidden]) for table in tables]
    numbers = list(inputs[0].select_dtypes("number"))
    words = [column for column in inputs[0] if column not in numbers]
    categories = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encoder = ColumnTransformer([("numbers", StandardScaler(), numbers), ("words", categories, words)]).fit(inputs[0])
    train, test = (
        Part(
            np.nan_to_num(encoder.transform(own)).astype(np.float32),
            (table[target] == positive).to_numpy(np.int64),
            table[group].to_numpy(str),
        )
        for own, table in zip(inputs, tables, strict=True)
    )
    return train, test


@cache
def table(name: str) -> tuple[pd.DataFrame, str, Any, str]:
    """Give a table, its label, the favourable value and the protected column, which is a feature too."""
    if name.startswith("adult"):
        rows = pd.concat([read_adult("data"), read_adult("test")], ignore_index=True)
        return rows, "income", ">50K", "sex"
    if name in BUILT_IN:
        source = BUILT_IN[name]
        return source.load(), source.target, source.positive, source.sensitive
    rows = pd.read_csv(Path(os.environ["FAIRMETA_DATA"]) / "tables" / f"{name.removesuffix('-race')}.csv.xz")
    return rows.drop(columns="task"), "label", 1, "race" if name.endswith("-race") else "group"


@lru_cache(maxsize=2)
def split(name: str, seed: int) -> tuple[Part, Part]:
    """A random 30% of a table's rows are for testing. Under ``adult-blind``, sex is no feature."""
    rows, target, positive, group = table(name)
    parts = train_test_split(rows, test_size=0.3, random_state=seed)
    return _encode(parts, target, positive, group, [group] * name.endswith("-blind"))


@cache
def synthetic() -> tuple[Part, Part]:
    """The split published with the FairBatch paper."""
    table = pd.read_csv(Path(os.environ["FAIRMETA_DATA"]) / "fairbatch-synthetic.csv")
    train, test = (
        Part(rows[["x1", "x2", "z"]].to_numpy(np.float32), (rows["y"] == 1).to_numpy(np.int64), rows["z"].to_numpy())
        for rows in (table[table["split"] == "train"], table[table["split"] != "train"])
    )
    return train, test


def flipped(part: Part, group: int, of_all_rows: bool, seed: int) -> Part:
    """Flip labels at random within one group: 10% of that group's, or as many as 10% of all rows."""
    inside, targets = np.flatnonzero(part.groups == group), part.targets.copy()
    count = len(targets if of_all_rows else inside) // 10
    targets[np.random.default_rng(seed).choice(inside, count, replace=False)] ^= 1
    return replace(part, targets=targets)


def rare_and_harder(_: int) -> tuple[Part, Part]:
    """One row in twenty is of a group whose label follows other features, and less sharply."""
    generator, parts = np.random.default_rng(0), []
    for rows in (8000, 40000):
        features, rare = generator.normal(size=(rows, 6)), generator.random(rows) < 0.05
        signal = np.where(rare, 2 * features[:, 1] + features[:, 0], 3 * features[:, 0])
        targets = (signal + generator.logistic(size=rows) > 0).astype(np.int64)
        parts.append(Part(features.astype(np.float32), targets, np.where(rare, "rare", "common")))
    return parts[0], parts[1]


def judge(logits: np.ndarray, part: Part) -> dict[str, float]:
    """Give accuracy and the gaps. A ``*_distance`` is the paper's: a group's rate from the overall rate."""
    rows = pd.DataFrame({"decision": logits > 0, "loss": np.logaddexp(0, logits * (1 - 2 * part.targets))})
    right = rows["decision"] == part.targets
    figures = {"accuracy": float(right.mean()), "balanced_accuracy": float(right.groupby(part.targets).mean().mean())}
    for name, inside in (
        ("parity", part.targets >= 0),
        ("opportunity", part.targets == 1),
        ("odds", part.targets == 0),
    ):
        decisions = rows["decision"][inside]
        rates = decisions.groupby(part.groups[inside]).mean()
        figures[name] = float(rates.max() - rates.min())
        figures[f"{name}_distance"] = float((rates - decisions.mean()).abs().max())
    for suffix in ("", "_distance"):
        figures[f"odds{suffix}"] = max(figures[f"odds{suffix}"], figures[f"opportunity{suffix}"])
    return figures | {"loss": float(np.ptp(rows["loss"].groupby(part.groups).mean()))}
