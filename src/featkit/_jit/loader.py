"""Load a kernel: from this process's memory, from the cache on disk, or by compiling it."""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import itertools
import logging
import os
import threading
from array import array
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import llvmlite

from featkit._jit.target import CpuTarget, current_target, llvm_binding

Kernel = Callable[..., int]

_log = logging.getLogger(__name__)
_lock = threading.Lock()
_loaded: dict[Hashable, tuple[Kernel, Kernel, Any]] = {}
_DIGEST_BYTES = hashlib.sha256().digest_size


def load(
    generator: str, shape: Hashable, arguments: int, target: CpuTarget | None = None
) -> Kernel:
    """The function that the module `generator` writes in its `generate(program, shape)`.

    It takes `arguments` integers or addresses, returns an integer, and runs without the GIL.
    The generator is imported only if there is something to compile.
    """
    return _load(generator, shape, arguments, target)[0]


def call_each(generator: str, shape: Hashable, calls: Sequence[Sequence[int]]) -> None:
    """Call a kernel with each of these arguments. Threads that gave up the GIL for every short
    call would spend more time waking each other than working."""
    if calls:
        table = array("q", itertools.chain.from_iterable(calls))
        _load(generator, shape, len(calls[0]), None)[1](table.buffer_info()[0], len(calls))


def _load(
    generator: str, shape: Hashable, arguments: int, target: CpuTarget | None
) -> tuple[Kernel, Kernel, Any]:
    with _lock:
        target = target or current_target()
        key = (generator, shape, target)
        if key not in _loaded:
            llvm = llvm_binding()
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code(*key)))
            engine.finalize_object()
            kernel, each = (
                ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + count))(engine.get_function_address(name))
                for name, count in (("kernel", arguments), ("each", 2))
            )
            # The engine owns the machine code, so it is kept beside the functions.
            _loaded[key] = kernel, each, engine
        return _loaded[key]


def _object_code(generator: str, shape: Hashable, target: CpuTarget) -> bytes:
    path = cache_folder() / f"{_fingerprint(generator, shape, target)}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == stored[:_DIGEST_BYTES]:
            return code

    from featkit._jit.program import KernelProgram

    _say_once(
        logging.INFO, f"compiling what this job is the first to need; it is kept in {path.parent}"
    )
    program = KernelProgram(target)
    importlib.import_module(generator).generate(program, shape)
    program.add_each()
    code = program.compile()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Runs that meet here write the same bytes, and a reader checks the digest: no lock needed.
        path.write_bytes(hashlib.sha256(code).digest() + code)
    except OSError as error:
        _say_once(
            logging.WARNING,
            f"cannot keep compiled code in {path.parent} ({error.strerror}), so every run compiles "
            "it. Set FEATKIT_CACHE_DIR to a folder that you can write to.",
        )
    return code


@functools.cache
def _say_once(level: int, message: str) -> None:
    _log.log(level, "%s", message)


def cache_folder() -> Path:
    if chosen := os.environ.get("FEATKIT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "featkit")


def _fingerprint(generator: str, shape: Hashable, target: CpuTarget) -> str:
    facts = (generator, shape, target, llvm_binding().get_process_triple(), llvmlite.__version__)
    return hashlib.sha256(repr(facts).encode() + digest_of_source()).hexdigest()[:32]


@functools.cache
def digest_of_source() -> bytes:
    """Of all of featkit, since a generator may take a constant or a function from any module."""
    digest = hashlib.sha256()
    for folder, inner, files in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(name for name in files if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(name.encode() + file.read())
    return digest.digest()
