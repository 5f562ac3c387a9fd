"""Reading environment variables. An empty one counts as not set."""

from __future__ import annotations

import os

from .._enums import HcclResult
from .._errors import HcclError


def bad_environment(explanation: str) -> HcclError:
    """Return the error for a variable that is missing or wrong."""
    return HcclError(HcclResult.HCCL_E_PARA, explanation=explanation)


def text(variable: str) -> str:
    """Return a variable's value, "" if it is not set."""
    return os.environ.get(variable, "").strip()


def first_set(*variables: str) -> str:
    """Return the name of the first variable that is set, "" if none is."""
    return next(filter(text, variables), "")


def number(variable: str, least: int = 0, most: int = 2**31 - 1) -> int | None:
    """Return a variable's value as a number, None if it is not set."""
    value = text(variable)
    if not value:
        return None
    if not (
        value.isascii() and value.isdigit() and len(value) < 20 and least <= int(value) <= most
    ):
        raise bad_environment(
            f"{variable} is {value!r}, but must be a number from {least} to {most}"
        )
    return int(value)
