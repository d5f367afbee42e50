"""The HTML pages. Each is one file that needs no network and runs no script."""

import math
from functools import cache
from typing import Any

import jinja2

from lightning_fairmeta.errors import as_amount
from lightning_fairmeta.outputs import FileKind

PAGE = FileKind(
    "a page of lightning-fairmeta",
    r"<!doctype html>.*img-src data:; style-src 'unsafe-inline'\">\s<title>[^<]*</title>\s<style>\s[^\n]*#1c2430",
)
"""The head of ``base.html.jinja``."""


def _number_filter(pattern: str) -> Any:
    return lambda value: "n/a" if value is None or math.isnan(value) else pattern.format(value)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    patterns = {"figure": "{:.3f}", "signed": "{:+.3f}", "ratio": "{:.2f}", "percent": "{:.1%}", "number": "{:,}"}
    environment.filters |= {filter_name: _number_filter(pattern) for filter_name, pattern in patterns.items()}
    environment.filters["amount"] = as_amount
    return environment


def render(name: str, **values: Any) -> bytes:
    """Fill in a template of this folder. All text is escaped."""
    return _environment().get_template(f"{name}.html.jinja").render(values).encode()
