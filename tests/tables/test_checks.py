"""Identifiers, copies, codes for missing values and units never reach a model in silence, and honest columns do."""

import json
import uuid
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from torch.utils.data import TensorDataset

from lightning_fairmeta import PDFM, EpisodicDataModule, TaskCorrection
from lightning_fairmeta.comparison import protocol
from lightning_fairmeta.errors import FairMetaWarning, InputError
from lightning_fairmeta.features.dataset_columns import from_dataset
from tests.helpers import datamodule, sites, trainer
from tests.tables.writing import cells, write

pytestmark = pytest.mark.filterwarnings("error::lightning_fairmeta.errors.FairMetaWarning")
TABLE = sites((150,) * 6)
ROWS = np.arange(len(TABLE))
RANDOM = np.random.default_rng(1)
NOISE = RANDOM.normal(size=len(TABLE))
CHANCE = RANDOM.random(len(TABLE))
MALE = (TABLE.sex == "m").to_numpy()
POSITIVE = (TABLE.outcome == "yes").to_numpy()
AGE = RANDOM.integers(18, 80, len(TABLE))
RACE = RANDOM.choice(list("ABCD"), len(TABLE))
PAY = np.exp(10 + (TABLE.skill + NOISE) / 4).round()
CONTINUOUS = {"target_type": "continuous", "positive": None}
MULTICLASS = {"target_type": "multiclass", "positive": None}


def schema(table, **options):
    return datamodule(table, **options).task_set.schema


def features(table, **options):
    return [column.name for column in schema(table, **options).encoder.columns]


COPIES = {
    "renamed": ({"x": TABLE.sex}, {}),
    "recoded": ({"x": np.where(MALE, "Mr", RANDOM.choice(["Ms", "Mrs"], len(TABLE)))}, {}),
    "numeric": ({"x": MALE + 1}, {}),
    "with slips": ({"x": MALE ^ (CHANCE < 0.04)}, {}),
    "with jitter": ({"x": MALE + NOISE / 20}, {}),
    "half unknown": ({"x": TABLE.sex.mask(CHANCE < 0.5, "Unknown")}, {}),
    "mostly empty": ({"x": TABLE.sex.mask(CHANCE < 0.85)}, {}),
    "with a third value": ({"x": TABLE.sex.mask(CHANCE < 0.15, "other")}, {}),
    "with a third code": ({"x": np.where(CHANCE < 0.3, 3, MALE + 1)}, {}),
    "with slips and other values": ({"x": np.where(CHANCE < 0.3, RACE, MALE ^ (ROWS % 50 == 0))}, {}),
    "mostly not asked": ({"x": TABLE.sex.mask(CHANCE < 0.7, "not asked")}, {}),
    "label or pending": ({"x": TABLE.outcome.mask(CHANCE < 0.2, "pending")}, {}),
    "filled for one group": ({"x": np.where(MALE, np.nan, AGE)}, {}),
    "one-hot": ({"x": RACE == "C", "race": RACE}, {"sensitive": ["sex", "race"]}),
    "coarser": ({"x": np.isin(RACE, ["A", "C"]), "race": RACE}, {"sensitive": "race"}),
    "finer": ({"x": AGE, "band": np.digitize(AGE, [30, 50])}, {"sensitive": "band"}),
    "label": ({"x": np.where(POSITIVE, "paid", "unpaid")}, {}),
    "label with slips": ({"x": (POSITIVE ^ (CHANCE < 0.03)).astype(int)}, {}),
    "amount behind the label": ({"x": POSITIVE * PAY}, {}),
    "date of a positive label": ({"x": np.where(POSITIVE, "2024-01-31", "")}, {}),
    "one class": ({"x": RACE == "B", "outcome": RACE}, MULTICLASS),
    "amount on another scale": ({"x": np.log(PAY).round(2), "outcome": PAY}, CONTINUOUS),
    "bands of an amount": ({"x": pd.qcut(PAY, 4, list("abcd")), "outcome": PAY}, CONTINUOUS),
}


@pytest.mark.parametrize("case", COPIES)
def test_a_copy_of_the_group_or_the_label_is_refused(case):
    columns, options = COPIES[case]
    table = TABLE.assign(**columns)
    with pytest.raises(InputError, match="Column 'x' alone gives away.*drop=.*check=False"):
        schema(table, **options)
    assert "x" in features(table, check=False, **options)
    assert "x" not in features(table, drop="x", **options)


HONEST = {
    "a feature with an AUC of .99": ({"x": 3.3 * POSITIVE + NOISE}, {}),
    "a flag that is right in nine rows of ten": ({"x": POSITIVE ^ (CHANCE < 0.1)}, {}),
    "a sensitive test for a rare label": ({"x": CHANCE < 0.13, "outcome": np.where(CHANCE < 0.05, "yes", "no")}, {}),
    "steps of a strong feature": ({"x": (2.6 * POSITIVE + NOISE).round()}, {}),
    "three bands of a strong feature": ({"x": pd.cut(2 * POSITIVE + NOISE, [-9, 0, 2, 9], labels=list("abc"))}, {}),
    "husbands, and a few wives": ({"x": np.where(CHANCE < 0.15 + 0.5 * MALE, TABLE.sex, RACE)}, {}),
    "a rare sign that settles a rare label": (
        {"x": CHANCE < 0.04, "outcome": np.where((CHANCE < 0.04) | (CHANCE > 0.95), "yes", "no")},
        {},
    ),
    "amounts of nine digits": ({"revenue": RANDOM.integers(10**8, 10**9, len(TABLE))}, {}),
    "ways of contact": ({"contact": [f"channel{age % 12}" for age in AGE]}, {}),
    "visits to a doctor": ({"doctor": AGE % 15}, {}),
    "a strong proxy": ({"x": 3 * MALE + NOISE}, {}),
    "a measurement that sets one class apart": ({"x": 10 * (RACE == "A") + NOISE, "outcome": RACE}, MULTICLASS),
    "last year's pay": ({"x": PAY * np.exp(RANDOM.normal(size=len(TABLE)) / 15), "outcome": PAY}, CONTINUOUS),
    "whole amounts": ({"x": RANDOM.integers(10**6, size=len(TABLE))}, {}),
    "Unix times": ({"x": RANDOM.integers(1_600_000_000, 1_700_000_000, len(TABLE))}, {}),
    "codes of occupations": ({"occupation_id": [f"o{code}" for code in AGE % 30]}, {}),
    "a count of visits": ({"visit_number": ROWS % 25}, {}),
    "weeks of a panel": ({"week": ROWS % 75}, {}),
    "a flag about phones": ({"phone": CHANCE < 0.5}, {}),
    "a count of calls": ({"mobile": AGE % 30}, {}),
    "a size of each task": ({"x": np.array([20, 900, 30, 500, 40, 800])[ROWS // 150]}, {}),
    "tasks that differ by degrees": ({"x": PAY * 2 ** (ROWS // 150)}, {}),
    "a scale from -2 to 2": ({"x": AGE % 5 - 2}, {}),
    "a scale from -1 to 1": ({"x": AGE % 3 - 1}, {}),
    "a scale from 1 to 9": ({"x": AGE % 9 + 1}, {}),
    "ages up to 99": ({"x": AGE + 20}, {}),
    "a cap on a long tail": ({"x": np.exp(10 + NOISE).round().clip(max=99_999)}, {}),
    "prices": ({"x": RANDOM.choice([*range(9, 200, 10), 499, 999], len(TABLE))}, {}),
    "amounts that are mostly 0": ({"x": PAY * (CHANCE < 0.3)}, {}),
    "seats": ({"x": [f"{age % 9 + 1}{letter}" for age, letter in zip(AGE, RACE, strict=True)]}, {}),
    "many bands": ({"x": [f"{age // 4 * 4} to {age // 4 * 4 + 3} years" for age in AGE]}, {}),
    "ordinals": ({"x": [f"{age % 15 + 4}th grade" for age in AGE]}, {}),
    "a few terms": ({"x": np.where(CHANCE < 0.5, "36 months", "60 months")}, {}),
    "codes with leading zeros": ({"x": [f"{age % 20:02}" for age in AGE]}, {}),
    "dates": ({"x": pd.Timestamp("1950-01-01") + pd.to_timedelta(CHANCE * 20_000 // 1, unit="D")}, {}),
    "a group that some tasks lack": ({"sex": TABLE.sex.mask((ROWS < 300) & (CHANCE < 0.3), "x")}, {}),
    "a class called none": ({"outcome": np.where(RACE == "A", "none", RACE)}, MULTICLASS),
}


@pytest.mark.parametrize("case", HONEST)
def test_an_honest_column_is_used_quietly(case):
    columns, options = HONEST[case]
    table = TABLE.assign(**columns)
    assert features(table, **options) == table.columns.drop(["site", "sex", "outcome"]).tolist()


def test_a_corrections_score_may_look_like_row_numbers():
    table = TABLE.assign(rank=(POSITIVE + NOISE / 3.5).argsort().argsort())
    rows = table[:150].assign(site="new")
    fair = TaskCorrection("rank", max_gap=0.5).fit(datamodule(table), verbose=False)
    assert (fair.adapt(rows).predict(rows) == rows.outcome).mean() > 0.85
    with pytest.raises(InputError, match="'gender' alone gives away"):
        TaskCorrection("rank").fit(datamodule(table.assign(gender=table.sex)))


LOGITS = 1.5 * NOISE
SCALES = {
    "logits": lambda logits: logits,
    "probabilities": expit,
    "percent": lambda logits: 100 * expit(logits),
    "out of ten": lambda logits: 10 * expit(logits),
    "odds": np.exp,
}


def scored(scores, logits=LOGITS):
    return TABLE.assign(risk=scores, outcome=np.where(expit(logits) > CHANCE, "yes", "no"))


def correct(table, **options):
    data = datamodule(table, val_tasks=0, test_tasks=0, **options)
    return TaskCorrection("risk", max_gap=0.5, group_aware=True).fit(data, verbose=False)


@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize(
    ("one", "other"),
    [("percent", "probabilities"), ("percent", "logits"), ("probabilities", "logits"), ("out of ten", "percent")],
)
def test_scores_on_another_scale_at_some_tasks_are_refused(one, other, tasks):
    table = scored(np.where(150 * tasks > ROWS, SCALES[one](LOGITS), SCALES[other](LOGITS)))
    with pytest.raises(InputError, match="'risk' is on another scale at 'site-.*kinds="):
        correct(table)


def test_percentages_of_a_rare_label_are_told_from_its_logits():
    logits = LOGITS - 4
    with pytest.raises(InputError, match="'risk' is on another scale"):
        correct(scored(np.where(ROWS < 450, 100 * expit(logits), logits), logits))


@pytest.mark.parametrize("scale", SCALES)
def test_tasks_may_differ_in_the_level_of_their_scores(scale):
    logits = LOGITS + np.array([-4, -2, 0, 0, 1, 3])[ROWS // 150]
    table = scored(SCALES[scale](logits), logits)
    rows = table[300:450].assign(site="new")
    assert (correct(table).adapt(rows).predict(rows) == rows.outcome).mean() > 0.65


@pytest.mark.parametrize("code", [-999, -1, 9999])
def test_a_code_among_scores_is_refused_until_its_rows_are_gone_or_it_is_confirmed(code):
    table = scored(np.where(ROWS % 7 == 0, code, expit(LOGITS)))
    with pytest.raises(InputError, match=f"'risk' holds {code} in 129 rows.*kinds="):
        correct(table)
    assert correct(table[table.risk != code]).fitted
    assert correct(table, kinds={"risk": "number"}).fitted


IDENTIFIERS = {
    "uid": lambda people: np.random.default_rng(0).integers(10**5, 10**6, len(TABLE))[people],
    "patient_id": lambda people: people * 7 + 1000,
    "PersonID": lambda people: people**2,
    "Unnamed: 0": lambda people: people,
    "email": lambda people: [f"someone{person}@example.org" for person in people],
    "contact": lambda people: [f"+49 30 {1234567 + person * 977}" for person in people],
    "reach": lambda people: 2025550000 + people * 13,
    "token": lambda people: [str(uuid.UUID(int=int(person) * 7**40)) for person in people],
    "who": lambda people: [f"Someone {'ABCDEFGHIJ'[person % 10]}. Else{person}" for person in people],
    "n": lambda people: people + 1,
}


@pytest.mark.parametrize("rows_each", [1, 3, 25])
@pytest.mark.parametrize("name", IDENTIFIERS)
def test_an_identifier_is_left_out_and_that_is_said_once(name, rows_each):
    data = datamodule(TABLE.assign(**{name: IDENTIFIERS[name](ROWS // rows_each)}))
    with pytest.warns(FairMetaWarning, match=f"'{name}' looks like an identifier.*kinds=") as caught:
        found = [data.task_set.schema, data.with_settings(seed=0).task_set.schema]
    assert len(caught) == 1
    assert {json.dumps(own.to_plain()) for own in found} == {json.dumps(schema(TABLE).to_plain())}


def test_people_who_move_between_tasks_are_known_by_their_one_group():
    people = RANDOM.integers(30, size=len(TABLE)) * 2 + MALE
    table = TABLE.assign(who=[f"p{person}" for person in people])
    with pytest.warns(FairMetaWarning, match="'who' looks like an identifier"):
        assert "who" not in features(table)


@pytest.mark.parametrize(
    ("name", "form"), [("doctor", "Else{}"), ("LoanOfficer", "Dr. A. Else{}"), ("reviewed_by", "Else{}, Someone")]
)
def test_the_names_of_staff_who_serve_all_tasks_and_groups_are_left_out(name, form):
    table = TABLE.assign(**{name: [form.format(chr(97 + age % 20)) for age in AGE]})
    with pytest.warns(FairMetaWarning, match=f"'{name}' looks like an identifier"):
        assert name not in features(table)


def test_kinds_keeps_an_identifier():
    assert "patient_id" in features(TABLE.assign(patient_id=ROWS), kinds={"patient_id": "number"})


DAYS = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(AGE * 20, unit="D"))
CODES = {
    "-999": (NOISE, [-999]),
    "9999": (AGE, [9999]),
    "9999 among amounts": (PAY / 2, [9999]),
    "-1 among ages": (AGE, [-1]),
    "-1 among counts": (AGE % 6, [-1]),
    "99 among ages": (AGE, [99]),
    "9 after a scale": (AGE % 5 + 1, [9]),
    "a value of the user's own": (NOISE, [-5000]),
    "999.9": (NOISE, [999.9]),
    "several": (AGE, [-7, -8, -9]),
    "both ends": (NOISE, [-999, 998]),
    "0 among heights": (170 + 5 * NOISE, [0]),
    "1900-01-01": (DAYS.astype(str), ["1900-01-01"]),
    "1970-01-01": (DAYS, [pd.Timestamp("1970-01-01")]),
    "9999-12-31": (DAYS.astype(str), ["9999-12-31"]),
}


@pytest.mark.parametrize("case", CODES)
def test_a_code_is_read_as_an_empty_cell_in_training_and_in_new_rows(case):
    if case == "9999-12-31" and int(pd.__version__.split(".")[0]) < 3:
        with pytest.raises(ValueError, match="'9999-12-31'.*missing="):
            schema(TABLE.assign(x=pd.Series(DAYS.astype(str)).mask(ROWS % 7 == 0, case)))
        return
    values, codes = CODES[case]
    emptied = TABLE.assign(x=pd.Series(values).mask(ROWS % 7 == 0))
    coded = emptied.assign(x=emptied.x.fillna(pd.Series(codes * len(TABLE))))
    right = schema(emptied).encoder.transform(emptied)
    with pytest.warns(FairMetaWarning, match="in 'x' is read as missing"):
        found = schema(coded)
    for own in (found, schema(coded, missing=codes), schema(coded, missing={"X": codes})):
        np.testing.assert_allclose(own.encoder.transform(coded), right, atol=1e-6)


def test_kinds_confirms_that_a_code_is_a_number():
    table = TABLE.assign(x=np.where(CHANCE < 0.2, 99, AGE))
    encoder = schema(table, kinds={"x": "number"}).encoder
    assert np.corrcoef(encoder.transform(table)[:, -1], table.x)[0, 1] == pytest.approx(1)


def test_missing_names_words_among_numbers_and_categories():
    emptied = TABLE.assign(skill=TABLE.skill.mask(CHANCE < 0.6), colour=TABLE.colour.mask(ROWS % 5 == 0))
    name = write(cells(emptied, missing="Not taken"))
    with pytest.raises(InputError, match="'skill' holds numbers, but 'Not taken'.*missing="):
        schema(name)
    found = schema(name, missing="not taken").encoder.transform(pd.read_csv(name, dtype=str))
    np.testing.assert_allclose(found, schema(emptied).encoder.transform(emptied), atol=1e-6)


ROLES_WITH_CODES = {
    "amount": ("outcome", PAY, -999, CONTINUOUS),
    "flag": ("outcome", POSITIVE.astype(int), 9, {"positive": 1}),
    "class": ("outcome", RACE, "unknown", MULTICLASS),
    "group": ("sex", MALE + 1, 9, {}),
}


@pytest.mark.parametrize("case", ROLES_WITH_CODES)
def test_a_code_in_the_label_or_the_group_is_refused_until_it_is_declared(case):
    name, values, code, options = ROLES_WITH_CODES[case]
    table = TABLE.assign(**{name: np.where(ROWS % 7 == 0, code, values)})
    with pytest.raises(InputError, match=f"{code}.*missing="):
        schema(table, **options)
    data = datamodule(table, missing={name: code}, **options)
    model = PDFM()
    with pytest.warns(FairMetaWarning, match=f"129 rows have no value in '{name}'"):
        data.setup()
    coded = table[:35].assign(site="new")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer(barebones=True, max_steps=1).fit(model, data)
        found, right = (model.adapt(rows).predict(coded) for rows in (coded, coded[ROWS[:35] % 7 > 0]))
    assert found.tolist() == pytest.approx(right.tolist())


def test_a_few_labels_that_would_set_the_unit_are_refused():
    with pytest.raises(InputError, match="'outcome', such as 52000000"):
        schema(TABLE.assign(outcome=PAY.mask(ROWS % 150 == 0, 52e6)), **CONTINUOUS)
    assert schema(TABLE.assign(outcome=np.exp(NOISE)), **CONTINUOUS).label_type.floor > 0


@pytest.mark.parametrize(
    "form",
    [
        "{:.1f} h",
        "{:.0f}kg",
        "${:.0f}k",
        "{:.0f} hours a week",
        "EUR {:.2f}",
        "{:.1f} kg/m2",
        "{:.1f}°C",
        "{0:.0f}h {0:.0f}m",
    ],
)
def test_numbers_with_a_unit_are_refused(form):
    table = TABLE.assign(x=[form.format(hours) for hours in 35 + 5 * NOISE])
    with pytest.raises(InputError, match="'x' holds numbers, but .*kinds="):
        schema(table)
    assert "x" in features(table, kinds={"x": "category"})


@pytest.mark.parametrize(("factor", "tasks"), [(60, 3), (1 / 12, 1), (1000, 2)])
def test_a_unit_that_differs_between_tasks_is_refused(factor, tasks):
    table = TABLE.assign(x=(35 + 5 * NOISE) * np.where(150 * tasks > ROWS, factor, 1))
    with pytest.raises(InputError, match="'x' is around .* in the task 'site-.*kinds="):
        schema(table, val_tasks=0, test_tasks=0)
    assert "x" in features(table, val_tasks=0, test_tasks=0, kinds={"x": "number"})


def test_another_unit_at_a_held_out_task_is_refused():
    table = TABLE.assign(x=(35 + 5 * NOISE) * np.where(ROWS < 150, 60, 1))
    with pytest.raises(InputError, match="'x' is around"):
        schema(table, test_tasks=[table.site[0]])


def with_task_sizes(sizes):
    table = sites((60,) * len(sizes))
    return table.assign(x=np.outer(sizes, np.random.default_rng(0).lognormal(0, 0.65, 60)).ravel())


# The states' median shares of people who speak little English in `communities`. California's is 12.7 on this scale.
STATES = [0.5, 0.5, 0.6, 0.6, 0.7, 0.8, 0.9, 0.9, 0.9, 0.9, 1.1, 1.5, 1.5, 1.6, 1.8, 1.8, 1.8, 2.1, 3.3]


@pytest.mark.parametrize("seed", range(4))
def test_the_largest_of_tasks_that_differ_widely_is_not_taken_for_another_unit(seed):
    warnings.filterwarnings("ignore", "Column .x. is far out")
    assert "x" in features(with_task_sizes([*STATES, 12.7]), seed=seed, test_tasks=0.33)


@pytest.mark.parametrize("sizes", [[*STATES, 60], [*STATES, 1 / 60], [*np.geomspace(0.6, 1.7, 19), 12]])
def test_another_unit_is_refused_among_tasks_that_differ(sizes):
    with pytest.raises(InputError, match="'x' is around"):
        schema(with_task_sizes(sizes))


def test_a_trainer_refuses_to_test_or_train_a_model_on_rows_in_another_unit():
    warnings.filterwarnings("ignore", "The model is nearly constant")
    table = TABLE.assign(hours=35 + 5 * NOISE)
    in_minutes = table.assign(hours=60 * table.hours)
    model = PDFM()
    trainer(barebones=True, max_steps=1).fit(model, datamodule(table))
    for run in (trainer(barebones=True).test, trainer(barebones=True).fit):
        with pytest.raises(InputError, match="'hours' .*check=False"):
            run(model, datamodule(in_minutes))
    for data in (datamodule(table), datamodule(in_minutes, check=False)):
        assert trainer(barebones=True).predict(model, data)


@pytest.mark.parametrize(
    ("spellings", "rows"),
    [
        (["Female", "Male"], ROWS < 450),
        (["Female", "Male"], CHANCE < 0.1),
        (["f", "Male"], CHANCE < 0.5),
        (["2", "1"], ROWS < 450),
        (["Frau", "Herr"], ROWS < 150),
        (["w", "m"], ROWS < 300),
    ],
)
def test_groups_with_two_spellings_are_refused(spellings, rows):
    table = TABLE.assign(sex=TABLE.sex.mask(rows, np.take(spellings, MALE)))
    with pytest.raises(InputError, match="In 'sex', .*Spell"):
        schema(table)
    assert schema(table, check=False).num_groups == len({"f", "m", *spellings})


@pytest.mark.parametrize(("groups", "message"), [(AGE, "different numbers"), (TABLE.outcome, "only one label")])
def test_a_protected_column_that_is_a_measurement_or_the_label_is_refused(groups, message):
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match=message):
        schema(TABLE.assign(sex=groups))


@pytest.mark.parametrize("place", [-3, 2])
def test_a_place_outside_an_items_tuple_is_refused(place):
    dataset = TensorDataset(torch.zeros(4), torch.ones(4))
    assert from_dataset("targets", -1, dataset).tolist() == [1] * 4
    with pytest.raises(InputError, match=f"targets={place} is no column"):
        from_dataset("targets", place, dataset)


@pytest.mark.slow
def test_real_tables_keep_all_their_features(data_folder):
    warnings.filterwarnings("ignore", ".*(read as missing|have no value)")
    types = {"salaries": "continuous", "crash-injuries": "multiclass", "stroke-countries": "multiclass"}
    for path in data_folder.glob("tables/*.csv.xz"):
        target_type = types.get(path.name.partition(".")[0], "binary")
        data = EpisodicDataModule(path, "task", "label", sensitive="group", target_type=target_type)
        assert len(data.task_set.schema.encoder.columns) == pd.read_csv(path, nrows=0).shape[1] - 3
    bank = EpisodicDataModule(data_folder / "bank-additional-full.csv", "month", "y", sensitive="marital")
    assert len(bank.task_set.schema.encoder.columns) == 18


@pytest.mark.slow
@pytest.mark.usefixtures("data_folder")
def test_communities_is_accepted_in_every_fold():
    for fold in protocol.folds(EpisodicDataModule("communities"), 3, seed=23):
        assert "PctNotSpeakEnglWell" in fold.task_set.schema.encoder.kinds
