"""What the toolkits' sides share. Each side is a child process that imports one toolkit.

A side runs in an empty folder with `clips/`. For each variant of a model it has the toolkit write
the model's config into the folder VARIANT, and stores in VARIANT.npz what the toolkit's own code
gives the model for each clip. A clip on which the toolkit fails is left out.
"""

import importlib.machinery
import re
import sys
import traceback
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np

PAGE = Path(__file__).parents[3] / "docs/front-ends.md"


def _refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("tests reach no network")


sys.addaudithook(_refuse_the_network)


def leave_out(*names):
    """Stands in for modules that the toolkit imports, but that have no part in its front end."""
    for name in names:
        spec = importlib.machinery.ModuleSpec(name, None)
        sys.modules[name] = MagicMock(__name__=name, __spec__=spec, __path__=[], __version__="0")


def store(variant, model_input):
    """`model_input(path)` gives (frames, columns)."""
    found = {}
    for path in sorted(Path("clips").iterdir()):
        try:
            found[path.stem] = np.asarray(model_input(str(path)))
        except Exception:
            traceback.print_exc()
    np.savez(f"{variant}.npz", **found)


def run_example(heading, **names):
    """Runs the first `py` block under this heading of the docs, and gives its variables."""
    pattern = rf"^### {heading}\n.*?^```py\n(.*?)^```"
    exec(re.search(pattern, PAGE.read_text(), re.M | re.S)[1], names)
    return names


def store_example(ours, theirs):
    """What the example of the docs got from its model, and what the toolkit gets by itself."""
    np.savez("example.npz", ours=np.asarray(ours), theirs=np.asarray(theirs))
