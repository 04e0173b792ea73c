"""Start NumPy cheaply, for a command that does its arithmetic in kernels and not in BLAS."""

import importlib
import os

_THREADS_VARIABLE = "OPENBLAS_NUM_THREADS"


def import_numpy() -> None:
    """Import NumPy with one BLAS thread, unless the user has chosen a number.

    OpenBLAS would start a thread for each core, and each spins for a tenth of a second. The setting
    is taken back afterwards, so that the commands of a wav.scp get the user's environment.
    """
    if _THREADS_VARIABLE not in os.environ:
        os.environ[_THREADS_VARIABLE] = "1"
        importlib.import_module("numpy")
        del os.environ[_THREADS_VARIABLE]
