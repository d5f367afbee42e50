"""``fairmeta correct``."""

from inspect import signature
from typing import Any

from lightning_fairmeta.cli.config_parser import data_parser, parse_options
from lightning_fairmeta.cli.page import add_page_argument, check_page, write_page
from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.comparison.protocol import score_rival
from lightning_fairmeta.core.sums import GAP_NAMES, PARITY
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError, counted, warn
from lightning_fairmeta.methods.figures import summarise
from lightning_fairmeta.serving.files import check_holds_only
from lightning_fairmeta.serving.task_correction import TaskCorrection
from lightning_fairmeta.tables.terminal import as_table


def run(arguments: list[str]) -> None:
    """Fit a `TaskCorrection`, save it, and say what it does on the test tasks and what to expect at a new one."""
    parser = data_parser("correct", "Make the scores of your own model fair at each new task.")
    parser.add_class_arguments(TaskCorrection, as_group=False, skip={"estimator"})
    parser.add_argument("--out", type=str, required=True, help="The folder for the correction.")
    parser.add_argument("--overwrite", type=bool, default=False, help="Also replace another model or correction.")
    parser.add_argument("--check", type=bool, default=True, help="With false, fit on rows that the checks refuse.")
    add_page_argument(parser)
    _, of_a_fit = parse_options(parser, arguments)
    parser.set_defaults(_aim_of(of_a_fit.get("model")))
    options, _ = parse_options(parser, arguments)
    out = options.pop("out")
    overwrite = options.pop("overwrite")
    check_holds_only(out, "correction", overwrite)
    page = options.pop("page", None)
    check_page(page, overwrite)
    settings = options.pop("data")
    if not options.pop("check"):
        settings["check"] = False
    data = EpisodicDataModule(**settings)
    fair = TaskCorrection(**options).fit(data, verbose=False)
    fair.save(out, overwrite=overwrite)
    if len(data.task_set.of("test")):
        try:
            print(_on_test_tasks(fair, data), end="\n\n")
        except InputError as error:
            warn(f"The test tasks could not be scored: {error}")
    fair.print_outlook()
    print(f"\nGive a new task its model with:\n  fairmeta adapt {as_argument(out)} ROWS --unlabelled ROWS --out DIR")
    write_page(page, fair)


def _aim_of(model: Any) -> dict[str, Any]:
    """Return the settings of a config's model that a correction has too, such as its criterion and its bound."""
    settings = model.get("init_args", model) if isinstance(model, dict) else {}
    return {name: settings[name] for name in signature(TaskCorrection).parameters if settings.get(name) is not None}


def _on_test_tasks(fair: TaskCorrection, data: EpisodicDataModule) -> str:
    learned, scores = fair.fitted
    data = data.with_settings(unlabelled=data.unlabelled_share(corrected=True)).encoded_by(learned.schema)
    label_type = learned.schema.label_type
    criterion = fair.aim.criterion
    gap = GAP_NAMES[criterion]

    records: list[dict[str, Any]] = []
    for name, scorer in {"without the correction": scores.without_bound(), "with it": scores}.items():
        figures = summarise(score_rival(scorer.query_logits, data, Aim(criterion)), label_type)
        shown = {key: figures[key] for key in (label_type.variety[0], *label_type.measures)}
        records.append({"decisions": name} | shown | {"measured_gap": figures[gap]})
    lines = [
        f"Means over {counted(figures['tasks'], 'test task')}, each adapted on {data.unlabelled:.0%} of its rows and "
        "scored on the others.",
        "On few rows, noise widens a measured gap.",
        as_table(records),
    ]
    counted_as = "gap" if criterion == PARITY else gap
    tasks = figures[f"tasks_without_{counted_as}"]
    groups = figures[f"groups_without_{counted_as}"]
    if tasks or groups:
        left_out = f"{counted(tasks, 'task')} and {counted(groups, 'group')}"
        lines.append(f"The gap leaves out {left_out} without rows to compare.")
    return "\n".join(lines)
