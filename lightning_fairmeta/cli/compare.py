"""``fairmeta compare``."""

from lightning_fairmeta.cli.config_parser import data_parser, parse_options
from lightning_fairmeta.comparison.runner import compare
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError, quoted, warn

_SHOWN = ["true_gap", "true_gap_high", "guarded_gap", "constant", "failed", "needs_group"]


def run(arguments: list[str]) -> None:
    """Compare, and print the main figures and the finding."""
    parser = data_parser("compare", "Compare methods on tasks that none of them saw.")
    parser.add_function_arguments(compare, skip={"data"}, as_group=False)
    options, unused = parse_options(parser, arguments)
    if options["out"] is None:
        raise InputError("Give --out a folder for the results and the report.")
    if unused:
        warn(
            f"compare does not use the settings {quoted(unused)}: each method runs with its defaults. "
            "Choose with --methods, --steps and --seeds."
        )
    data = EpisodicDataModule(**options.pop("data"))
    results = compare(data, **options)
    shown = results[["method", "shots", *data.task_table.labels.measures, *_SHOWN]]
    print(shown.to_string(index=False, float_format="%.3f"))
    print(f"\n{results.attrs['finding']}\nThe report is {options['out']}/report.html.")
