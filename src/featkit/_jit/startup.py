"""Start NumPy for a command that does no linear algebra."""

import importlib
import os

_VARIABLE = "OPENBLAS_NUM_THREADS"


def import_numpy() -> None:
    """OpenBLAS starts a thread for each core, and each spins for a tenth of a second.

    The setting is taken back, so that the commands of a wav.scp get the user's environment.
    """
    if _VARIABLE not in os.environ:
        os.environ[_VARIABLE] = "1"
        importlib.import_module("numpy")
        del os.environ[_VARIABLE]
