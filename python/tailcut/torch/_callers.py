"""Finds the loader or trainer that is calling.

A sampler is told nothing: not how far the training is, what a trainer has restored, nor which
ranks share a model. Those that know are on the stack when they ask it for something.
"""

import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

LOADERS = re.compile(r"torch\.utils\.data\.dataloader|torchdata\.stateful_dataloader\..*")
TORCHDATA = re.compile(r"torchdata\..*")
ACCELERATE_LOADERS = re.compile(r"accelerate\.data_loader")
ACCELERATE_SAVER = re.compile(r"accelerate\.checkpointing")
DCP_LOADER = re.compile(r"torch\.distributed\.checkpoint\.state_dict_loader")
FABRIC = re.compile(r"lightning[._]fabric\.fabric")
FABRIC_LOADER = re.compile(r"lightning[._]fabric\.wrappers")
HF_TRAINER = re.compile(r"transformers\.trainer")
TRAINER = re.compile(r"(lightning\.pytorch|pytorch_lightning)\.trainer\.trainer")


class Method:
    """A function as a method of one object of theirs.

    It makes no cycle: workers that the collector has to end take five seconds each.
    """

    def __init__(self, function: Callable[..., Any], owner: object) -> None:
        self._function, self._owner = function, weakref.ref(owner)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(self._owner(), *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self._function, self._owner())


def frames(module: re.Pattern[str], *functions: str) -> Iterator[FrameType]:
    """The calls under way in that module, or just those of these functions, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        named = not functions or frame.f_code.co_name in functions
        if named and module.fullmatch(frame.f_globals.get("__name__", "")):
            yield frame
        frame = frame.f_back


def is_calling(module: re.Pattern[str], *functions: str) -> bool:
    return any(frames(module, *functions))


def variable(name: str, module: re.Pattern[str], *functions: str) -> Any:
    """That local variable of the innermost such call that has it, or None."""
    values = (frame.f_locals.get(name) for frame in frames(module, *functions))
    return next((value for value in values if value is not None), None)


def instance(kind: str, module: re.Pattern[str], *functions: str) -> Any:
    """The innermost caller of that class or of a subclass, or None."""
    callers = (frame.f_locals.get("self") for frame in frames(module, *functions))
    return next((it for it in callers if is_a(kind, it)), None)


def is_a(kind: str, value: object) -> bool:
    """By name, so that nothing is imported."""
    return any(base.__name__ == kind for base in type(value).__mro__)
