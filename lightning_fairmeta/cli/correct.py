"""``fairmeta correct``."""

from typing import Any

from lightning_fairmeta.cli.config_parser import data_parser, parse_options
from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.comparison.protocol import score_rival
from lightning_fairmeta.core.sums import GAP_NAMES
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError, counted, quoted, warn
from lightning_fairmeta.methods.figures import summarise
from lightning_fairmeta.serving.loading import check_holds_only, saved_kind
from lightning_fairmeta.serving.task_correction import TaskCorrection
from lightning_fairmeta.tables.terminal import as_table


def run(arguments: list[str]) -> None:
    """Fit a `TaskCorrection`, save it, and say what it does on the test tasks and what to expect at a new one."""
    parser = data_parser("correct", "Make the scores of your own model fair at each new task.")
    parser.add_class_arguments(TaskCorrection, as_group=False)
    parser.add_argument("--out", metavar="DIR", type=str, required=True, help="the folder for the correction")
    options, unused = parse_options(parser, arguments)
    if unused:
        warn(f"correct trains no network, so it does not use the settings {quoted(unused)}.")
    data, out = EpisodicDataModule(**options.pop("data")), options.pop("out")
    if saved_kind(out) == "tasks":
        check_holds_only(out, "correction")
    fair = TaskCorrection(**options).fit(data, verbose=False)
    fair.save(out)
    if len(data.task_set.of("test")):
        try:
            print(_on_test_tasks(fair, data), end="\n\n")
        except InputError as error:
            warn(f"The test tasks could not be scored: {error}")
    print(fair.fitted[1].correction.forecaster().outlook())
    print(f"\nGive a new task its model with:\n  fairmeta adapt {as_argument(out)} ROWS --unlabelled ROWS --out DIR")


def _on_test_tasks(fair: TaskCorrection, data: EpisodicDataModule) -> str:
    learned, scores = fair.fitted
    data = data.with_settings(unlabelled=data.unlabelled_share(corrected=True)).encoded_by(learned.schema)
    label_type = learned.schema.label_type

    records: list[dict[str, Any]] = []
    for name, scorer in {"without the correction": scores.without_bound(), "with it": scores}.items():
        figures = summarise(score_rival(scorer.query_logits, data, fair.aim.criterion), label_type=label_type)
        shown = (label_type.variety[0], *label_type.measures)
        gap = GAP_NAMES[fair.aim.criterion]
        records.append({"decisions": name} | {key: figures[key] for key in shown} | {"measured_gap": figures[gap]})
    lacking = figures["tasks_without_gap" if gap == "parity_gap" else f"tasks_without_{gap}"]
    groups = figures["groups_without_gap" if gap == "parity_gap" else f"groups_without_{gap}"]
    note = f"\nThe gap leaves out {counted(lacking, 'task')} and {counted(groups, 'group')} without rows to compare."
    return (
        f"Means over {counted(figures['tasks'], 'test task')}, each adapted on {data.unlabelled:.0%} of its rows and "
        f"scored on the others.\nOn few rows, noise widens a measured gap.\n{as_table(records)}"
        + note
        * bool(lacking + groups)
    )
