"""Load a kernel: from this process's memory, from the cache on disk, or by compiling it.

A kernel is named by two things. Its `generator` is the name of the module whose
`generate(program, shape)` writes it, and which is imported only if there is something to compile.
Its `shape` is whatever is fixed in the code, such as the FFT's size. The shape's `repr` goes into
the cache's key, so it must be complete, and the same in every run.

A cached file is the SHA-256 of an object file, followed by that object file.
"""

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
from typing import NamedTuple

import llvmlite

from featkit._jit.target import CpuTarget, current_target, llvm_binding

# The packages that have kernels, and all below them, from the lowest up. None imports a later one.
KERNEL_PACKAGES = ["_jit", "_io", "_options", "_engines", "_audio", "_tables", "_frontend"]

_SOURCE_ROOT = Path(__file__).parents[1]
_log = logging.getLogger(__name__)

# It takes integers and addresses, returns an integer, and runs without the GIL.
Kernel = Callable[..., int]


class _LoadedKernel(NamedTuple):
    kernel: Kernel
    each: Kernel  # See `KernelProgram.add_each`.
    engine: object  # LLVM's engine owns the machine code, so it must live as long as the functions.


_lock = threading.Lock()
_loaded: dict[tuple[str, Hashable, CpuTarget], _LoadedKernel] = {}


def load(
    generator: str, shape: Hashable, arguments: int, target: CpuTarget | None = None
) -> Kernel:
    """The kernel that `generator` writes for `shape`, as a function of so many `arguments`."""
    return _load_once(generator, shape, arguments, target).kernel


def call_each(generator: str, shape: Hashable, calls: Sequence[Sequence[int]]) -> None:
    """Call a kernel with each of these lists of arguments, and give up the GIL only once.

    Threads that gave it up for every short call would spend more time waking each other than
    working.
    """
    if calls:
        table = array("q", itertools.chain.from_iterable(calls))
        table_address, _ = table.buffer_info()
        _load_once(generator, shape, len(calls[0]), None).each(table_address, len(calls))


def _load_once(
    generator: str, shape: Hashable, arguments: int, target: CpuTarget | None
) -> _LoadedKernel:
    with _lock:
        target = target or current_target()
        key = (generator, shape, target)
        if key not in _loaded:
            _loaded[key] = _link(_object_code(generator, shape, target), arguments, target)
        return _loaded[key]


def _link(object_code: bytes, arguments: int, target: CpuTarget) -> _LoadedKernel:
    """Put object code into executable memory, and wrap its two entry points for Python."""
    llvm = llvm_binding()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()

    def entry_point(name: str, argument_count: int) -> Kernel:
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)
        return signature(engine.get_function_address(name))

    return _LoadedKernel(entry_point("kernel", arguments), entry_point("each", 2), engine)


def _object_code(generator: str, shape: Hashable, target: CpuTarget) -> bytes:
    path = cache_folder() / f"{_cache_key(generator, shape, target)}.o"
    code = _read_cached(path)
    if code is None:
        message = f"compiling what this job is the first to need; it is kept in {path.parent}"
        _log_once(logging.INFO, message)
        code = _compile(generator, shape, target)
        _write_cached(path, code)
    return code


def _compile(generator: str, shape: Hashable, target: CpuTarget) -> bytes:
    from featkit._jit.program import KernelProgram  # Only a run that compiles needs LLVM's builder.

    program = KernelProgram(target)
    importlib.import_module(generator).generate(program, shape)
    program.add_each()
    return program.compile()


@functools.cache
def _log_once(level: int, message: str) -> None:
    _log.log(level, "%s", message)


# The cache on disk

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("FEATKIT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "featkit")


def digest_of_source(last_package: str = "") -> bytes:
    """A hash of featkit's source: of a package with kernels and those it may import, or else all.

    A generator may take a constant from any of those. Leaving out the others spares a short command
    the reading of two hundred files.
    """
    if last_package in KERNEL_PACKAGES:
        packages = KERNEL_PACKAGES[: KERNEL_PACKAGES.index(last_package) + 1]
    else:
        packages = sorted(path.parent.name for path in _SOURCE_ROOT.glob("*/__init__.py"))
    return hashlib.sha256(b"".join(map(_digest_of_package, ["", *packages]))).digest()


@functools.cache
def _digest_of_package(package: str) -> bytes:
    """The empty name stands for the modules at the top, without the packages beside them."""
    digest = hashlib.sha256()
    for folder, subfolders, files in os.walk(_SOURCE_ROOT / package):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"}) if package else []
        for name in sorted(name for name in files if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(name.encode() + file.read())
    return digest.digest()


def _cache_key(generator: str, shape: Hashable, target: CpuTarget) -> str:
    """A hash of all that decides the code, so that unlike machines may share one cache."""
    facts = (generator, shape, target, llvm_binding().get_process_triple(), llvmlite.__version__)
    _, package, *_ = generator.split(".")
    return hashlib.sha256(repr(facts).encode() + digest_of_source(package)).hexdigest()[:32]


def _read_cached(path: Path) -> bytes | None:
    """The object code, or None if the file is missing, damaged or still being written."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:
            return code
    return None


def _write_cached(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # No lock is needed: runs that meet here write the same bytes, and readers check the digest.
        path.write_bytes(hashlib.sha256(code).digest() + code)
    except OSError as error:
        _log_once(
            logging.WARNING,
            f"cannot keep compiled code in {path.parent} ({error.strerror}), so every run compiles "
            "it. Set FEATKIT_CACHE_DIR to a folder that you can write to.",
        )
