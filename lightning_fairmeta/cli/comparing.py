"""``fairmeta compare``."""

from lightning_fairmeta.cli.training import Parser
from lightning_fairmeta.comparison.runner import compare
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError

_SHOWN = ["method", "shots", "accuracy", "balanced_accuracy", "true_gap", "constant", "failed"]


def run(arguments: list[str]) -> None:
    """Compare, and print the main figures and the finding."""
    parser = Parser(prog="fairmeta compare", description="Compare methods on tasks that none of them saw.")
    parser.add_argument("--config", action="config", help="a YAML file with any of these options")
    parser.add_class_arguments(EpisodicDataModule, "data")
    parser.add_function_arguments(compare, skip={"data"}, as_group=False)
    options = parser.parse_args(arguments[1:]).as_dict()
    options.pop("config", None)
    if options["out"] is None:
        raise InputError("Give --out a folder for the results and the report.")
    results = compare(EpisodicDataModule(**options.pop("data")), **options)
    print(results[_SHOWN].to_string(index=False, float_format="%.3f"))
    print(f"\n{results.attrs['finding']}\nThe report is {options['out']}/report.html.")
