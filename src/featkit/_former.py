"""The modules that pickles of earlier releases name, and where their contents are now.

Each is a stub in `sys.modules`, which `import` looks at before it searches. It loads nothing until
a pickle asks it for a name.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

# Packages that had no underscore at first, with their modules. Two of them are gone altogether.
_FORMER = {
    "audio": "base",
    "corpus": "declare",
    "errors": "",
    "features": "api",
    "jobs": "cmvn convert directory extract inspection packing request slicing table_job",
    "streams": "commands",
    "tables": "api values",
}
_FORMER_IN_TRAINING = ("augment", "batches", "dataset", "loader", "sampler")
_HOMES = {
    "featkit._audio.base": "BadAudio",
    "featkit._commands.parts.summaries": "DirectorySummary",
    "featkit._commands.slice": "SliceSummary",
    "featkit._errors": "EntryError JobError",
    "featkit._options.declare": "OptionError",
    "featkit._run.summaries": "Summary TableSummary",
    "featkit._streams.commands": "CommandFailed",
    "featkit._tables.api": "Table",
    "featkit._tables.values": "Policy",
}


def _find(name: str) -> Any:
    if not name.startswith("_"):
        homes = [home for home, names in _HOMES.items() if name in names.split()]
        for module in map(importlib.import_module, [*homes, "featkit", "featkit.training"]):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(name)


def register() -> None:
    names = [f"training.{name}" for name in _FORMER_IN_TRAINING]
    for package, modules in _FORMER.items():
        for spelling in (package, f"_{package}") if package in ("corpus", "jobs") else (package,):
            names += [spelling, *(f"{spelling}.{module}" for module in modules.split())]
    for name in names:
        sys.modules[f"featkit.{name}"] = stub = ModuleType(f"featkit.{name}")
        vars(stub)["__getattr__"] = _find
