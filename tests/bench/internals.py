"""The little that the benchmarks need from inside featkit.

`--beside-release` also runs them on the release, whose modules have other names.
"""

try:
    from featkit._engines.cpu import backend
    from featkit._jit.target import current_target
except ModuleNotFoundError:
    from featkit._features.cpu import backend
    from featkit._native.target import current_target


def has_avx512():
    return current_target().lanes == 16


def forget_kernels():
    """Make featkit read FEATKIT_CPU again."""
    current_target.cache_clear()
    backend._prepare.cache_clear()
