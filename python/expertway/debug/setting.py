"""Whether an exchange runs in debug mode."""

import os
from collections.abc import Callable

from expertway._native import InvalidArgumentError, MismatchError

_VARIABLE = "EXPERTWAY_DEBUG"
# The same padding and words as in src/core/environment.cpp.
_PADDING = " \t\r\n\"',;[]"
_ON = ("1", "true", "yes", "y", "on")
_OFF = ("0", "false", "no", "n", "off", "")


def _wanted(debug: object, carry_on: bool) -> bool:
    name, given = (_VARIABLE, os.environ.get(_VARIABLE, "")) if debug is None else ("debug", debug)
    word = str(given).strip(_PADDING).lower()
    if word not in _ON + _OFF:
        raise InvalidArgumentError(f"{name} is {given!r}; expected 1, true, yes or on, or else 0, false, no or off")
    if word in _ON and carry_on:
        raise InvalidArgumentError(f"{name} is {given!r}, but debug mode cannot check an exchange that has carry_on")
    return word in _ON


def agree_on_debug(debug: bool | None, carry_on: bool, all_gather: Callable[[bytes], list[bytes]]) -> bool:
    """Collective. None follows `EXPERTWAY_DEBUG`. A bad value or a disagreement raises on every rank."""
    try:
        mine = "on" if _wanted(debug, carry_on) else "off"
    except InvalidArgumentError as error:
        mine = str(error)
    answers = [answer.decode() for answer in all_gather(mine.encode())]
    for rank, answer in enumerate(answers):
        if answer not in ("on", "off"):
            raise InvalidArgumentError(f"rank {rank}: {answer}")
    for rank, answer in enumerate(answers):
        if answer != answers[0]:
            raise MismatchError(
                f"ranks disagree about debug ({_VARIABLE}): rank 0 has it {answers[0]}, and rank {rank} has it {answer}"
            )
    return mine == "on"
