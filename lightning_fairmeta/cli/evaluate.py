"""``fairmeta evaluate``."""

from lightning_fairmeta.cli.parser import DIALECT, Parser
from lightning_fairmeta.cli.printing import with_flags
from lightning_fairmeta.serving.adapted import AdaptedTasks
from lightning_fairmeta.serving.adapted_model import AdaptedModel
from lightning_fairmeta.serving.loading import choose_one, load_adapted
from lightning_fairmeta.serving.rows import read_for
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.terminal import as_table

_OF_ALL_ROWS = ["rows", "selection_rate", "rate", "mean"]
_OF_LABELLED = ["true_positive_rate", "false_positive_rate", "accuracy", "rmse"]


def run(arguments: list[str]) -> None:
    """Print the evidence, the groups' rates or means, and the gaps."""
    parser = Parser(prog="fairmeta evaluate", description="Judge whether a model's gap is within a bound.")
    parser.add_argument("folder", type=str, help="A folder that fairmeta adapt wrote.")
    parser.add_argument("rows", type=str, help="Rows that the model did not adapt on. Parity needs no labels.")
    parser.add_argument("--task", type=str, help="Whose model and rows, if the folder holds those of many tasks.")
    parser.add_method_arguments(AdaptedModel, "evaluate", as_group=False, skip={"rows", *DIALECT})
    parser.add_dialect()
    options = parser.given(arguments[1:], names=["person", "missing"])
    folder = options.pop("folder")
    rows = options.pop("rows")
    task = options.pop("task", None)

    loaded = load_adapted(folder)
    site = choose_one(loaded, folder, task)
    if isinstance(loaded, AdaptedTasks):
        dialect = Dialect(**{name: options[name] for name in DIALECT if name in options})
        rows = loaded.rows_of(task or next(iter(loaded)), read_for(site.schema, rows, dialect))
    found = site.evaluate(rows, **options).redacted
    assert found is not None
    shown = _OF_ALL_ROWS + _OF_LABELLED if found.labelled_rows else _OF_ALL_ROWS
    tables = [found.groups.filter(shown)]
    if found.labelled_rows and len(found.gaps) > 1:
        tables.append(found.gaps.rename_axis("criterion"))
    lines = [with_flags(line, "evaluate") for line in str(found).splitlines()]
    records = [table.astype(object).where(table.notna(), None).reset_index().to_dict("records") for table in tables]
    print("\n".join(lines), *map(as_table, records), sep="\n\n")
