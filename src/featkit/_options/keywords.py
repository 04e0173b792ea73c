"""Keywords that several public functions share, declared once and still shown by each."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def also_takes(*others: Callable[..., Any], without: Collection[str] = ()) -> Callable[[F], F]:
    """The function's `**flags` stand for the keywords of these: in `help`, and in a TypeError."""

    def decorate(function: F) -> F:
        own = inspect.signature(function)
        *named, rest = own.parameters.values()
        shared = [x for other in others for x in inspect.signature(other).parameters.values()]
        named += [x for x in shared if x.kind is x.KEYWORD_ONLY and x.name not in without]
        is_open = shared[-1].kind is rest.kind
        names = {parameter.name for parameter in named}

        @functools.wraps(function)
        def checked(*arguments: Any, **flags: Any) -> Any:
            for name in () if is_open else flags.keys() - names:
                raise TypeError(
                    f"{function.__name__}() got an unexpected keyword argument '{name}'"
                )
            return function(*arguments, **flags)

        vars(checked)["__signature__"] = own.replace(parameters=named + [rest] * is_open)
        return cast(F, checked)

    return decorate
