"""``fairmeta rollback``."""

from pathlib import Path

from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.errors import quoted
from lightning_fairmeta.serving.folder import list_versions, read_tasks, roll_back
from lightning_fairmeta.serving.snapshots import own_capacities
from lightning_fairmeta.tables.terminal import as_table


def run(arguments: list[str]) -> None:
    parser = Parser.of_command(rollback, skip={"version"})
    parser.add_argument("--version", help="The rules to return to. Without it, the folder's versions are listed.")
    rollback(**parser.given(arguments[1:]))


def rollback(folder: Path, *, version: str | None = None) -> None:
    """Make an earlier version of the rules the current one. The record and the later versions stay.

    Args:
        folder: A folder that fairmeta adapt --each_task wrote.
    """
    if version is None:
        print(as_table(list_versions(read_tasks(folder).revisions).fillna("").to_dict("records")))
        print("\nTimes are in UTC, and the last version is the current one. Return to another with:")
        print(f"  fairmeta rollback {as_argument(folder)} --version VERSION")
        return
    replaced, current = roll_back(folder, version)
    if replaced["version"] == version:
        print(f"The rules have version {version} already.")
        return
    print(f"The rules now have version {version}. The record stays, and so does version {replaced['version']}.")
    if absent := [task["name"] for key, task in replaced["tasks"].items() if key not in current["tasks"]]:
        print(f"That version has no model of {quoted(absent)}. Give them one with fairmeta adapt --each_task.")
    before = own_capacities(replaced)
    after = own_capacities(current)
    kept = {key: task["name"] for key, task in current["tasks"].items() if key in replaced["tasks"]}
    if others := [name for key, name in kept.items() if before.get(key) != after.get(key)]:
        print(f"That version has another capacity at {quoted(others)}. The next update can change it with --capacity.")
