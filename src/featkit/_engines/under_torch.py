"""What a caller's torch is doing, found out without importing it."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from featkit._options.keywords import explains_type_errors

P = ParamSpec("P")
R = TypeVar("R")


def hidden_from_torch_compile(function: Callable[P, R]) -> Callable[P, R]:
    """torch.compile calls it as it is, and does not follow it down to the kernels' addresses."""

    @functools.wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> R:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return sys.modules["torch"].compiler.disable(function)(*arguments, **keywords)  # type: ignore[no-any-return]
        return function(*arguments, **keywords)

    return explains_type_errors(guarded)


def is_tensor(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_traced() -> bool:
    """Whether torch is recording its operations, and would not see those of featkit's kernels."""
    torch, proxies = sys.modules["torch"], sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(torch.jit.is_tracing() or (proxies and proxies.get_proxy_mode()))
