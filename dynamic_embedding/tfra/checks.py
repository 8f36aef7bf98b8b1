"""How the adapters treat arguments that change nothing here."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

F = TypeVar("F")
_warned: set[str] = set()


def shown_as(core: Any) -> Callable[[F], F]:
    """Makes `help` show an adapter with the signature and the docstring of what it adapts."""

    def decorate(adapter: F) -> F:
        adapter.__doc__, vars(adapter)["__signature__"] = core.__doc__, inspect.signature(core)
        return adapter

    return decorate


def warn_once(text: str) -> None:
    # Python's own memory of warnings is by line, and is lost whenever a filter changes.
    if text not in _warned:
        _warned.add(text)
        warnings.warn(text, stacklevel=3)


def check_matches(option: str, given: Any, actual: int) -> None:
    if given is not None and given != actual:
        raise ValueError(f"{option} is {given!r}, but in this job it is {actual}. Leave it out.")


def check_flags(**flags: Any) -> None:
    for option, value in flags.items():
        if not isinstance(value, bool | np.bool_ | None):
            raise TypeError(f"{option} must be True or False, not {value!r}.")
