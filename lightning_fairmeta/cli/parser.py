"""How every subcommand reports a wrong command line."""

import argparse
import sys
from typing import NoReturn


def fail(message: object, status: int = 2) -> NoReturn:
    """Print one message, without a traceback or a page of usage, and exit."""
    print(f"fairmeta: error: {message}", file=sys.stderr)
    raise SystemExit(status)


class PlainParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(f"{message}. See {self.prog} --help.")
