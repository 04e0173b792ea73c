"""The keywords of public functions: those that several share, and what is wrong with one."""

import functools
import inspect
import numbers
import os
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from featkit._errors import FeatkitError, UsageError
from featkit._options.declare import Options

F = TypeVar("F", bound=Callable[..., Any])

_PYTHONS_OWN = TypeError, ValueError, AttributeError, OverflowError, KeyError


def also_takes(*others: Callable[..., Any], without: Collection[str] = ()) -> Callable[[F], F]:
    """The function's `**flags` stand for the keywords of these: in `help`, and in a TypeError."""

    def decorate(function: F) -> F:
        own = inspect.signature(function)
        *named, rest = own.parameters.values()
        shared = [x for other in others for x in _parameters(other)]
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
        return explains_type_errors(cast(F, checked))

    return decorate


def _parameters(function: Callable[..., Any]) -> Iterable[inspect.Parameter]:
    if not (isinstance(function, type) and issubclass(function, Options)):
        return inspect.signature(function).parameters.values()
    return [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=x.default, annotation=x.type
        )
        for name, x in function.fields().items()
    ]


def explains_type_errors(function: F) -> F:
    """If it fails with one of Python's own errors, an argument of the wrong type is named.

    Types are looked at only then, so a call that works costs nothing and is never refused.
    """

    @functools.wraps(function)
    def explaining(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except _PYTHONS_OWN as error:
            _blame(error, function, arguments, keywords)
            raise

    @functools.wraps(function)
    def generating(*arguments: Any, **keywords: Any) -> Any:
        try:
            yield from function(*arguments, **keywords)
        except _PYTHONS_OWN as error:
            _blame(error, function, arguments, keywords)
            raise

    return cast(F, generating if inspect.isgeneratorfunction(function) else explaining)


def _blame(error: Exception, function: Any, arguments: Any, keywords: Any) -> None:
    if isinstance(error, FeatkitError):
        return
    signature = inspect.signature(function)
    try:
        given = signature.bind(*arguments, **keywords).arguments
    except TypeError:  # Python has said what is missing or unknown.
        return
    for name, value in given.items():
        if wanted := _misfit(value, signature.parameters[name].annotation):
            raise UsageError(f"{name} must be {wanted}, not {value!r:.60}") from None


_KINDS: dict[Any, tuple[Any, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (numbers.Integral, "True or False"),
    str: (str, "text"),
    bytes: (bytes, "bytes"),
    os.PathLike: (os.PathLike, "a path"),
    types.NoneType: (types.NoneType, "None"),
    Mapping: (Mapping, "a mapping"),
    Callable: (Callable, "a function"),
}


def _misfit(value: Any, annotation: Any) -> str:
    """What it should be instead, as far as that can be told."""
    origin = typing.get_origin(annotation) or annotation
    if origin in (types.UnionType, typing.Union):
        wanted = [_misfit(value, member) for member in typing.get_args(annotation)]
        return " or ".join(dict.fromkeys(wanted)) if all(wanted) else ""
    if origin is Sequence:
        wanted = (
            [_misfit(x, *typing.get_args(annotation)) for x in value]
            if isinstance(value, list | tuple)
            else ["such"]
        )
        return "a list of such" if any(wanted) else ""
    if origin is Mapping and isinstance(value, Mapping):
        pairs = (zip(item, typing.get_args(annotation), strict=True) for item in value.items())
        return next(
            (f"a mapping of {x}" for pair in pairs for each in pair if (x := _misfit(*each))), ""
        )
    kind, words = _KINDS.get(origin, (object, ""))
    if isinstance(value, str) and "\0" in value and origin in (str, Any):
        return "text with no NUL in it"
    return "" if isinstance(value, kind) else words
