"""Find out what a caller's torch is doing, without importing torch.

A caller who passes a tensor or compiles a model has imported torch already, so it is enough to
look in `sys.modules`.
"""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from featkit._options.keywords import explains_type_errors

P = ParamSpec("P")
R = TypeVar("R")


def hidden_from_torch_compile(function: Callable[P, R]) -> Callable[P, R]:
    """Make `torch.compile` call a public function as it is, and not trace into it.

    Tracing would follow it down to the raw addresses that the CPU kernels take. Like every public
    function, the result also `explains_type_errors`.
    """

    @functools.wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> R:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            untraced: Callable[P, R] = sys.modules["torch"].compiler.disable(function)
            return untraced(*arguments, **keywords)
        return function(*arguments, **keywords)

    return explains_type_errors(guarded)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_traced() -> bool:
    """Whether torch is recording its operations, and would miss those of featkit's kernels."""
    torch = sys.modules["torch"]
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(torch.jit.is_tracing() or (proxies and proxies.get_proxy_mode()))
