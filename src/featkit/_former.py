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
# Private modules that the second release's pickles name.
_FORMER_PRIVATE = (
    "_commands.pack.summaries _commands.parts _commands.parts.summaries _features _features.api "
    "_front_end _front_end.module _streams _streams.commands _tables.values training._audio "
    "training._dataset training._loader _run.summaries"
)
_HOMES = {
    "featkit._audio.base": "BadAudio",
    "featkit._parts.driver": "DirectorySummary",
    "featkit._commands.slice": "SliceSummary",
    "featkit._errors": "EntryError JobError",
    "featkit._options.declare": "OptionError",
    "featkit._job.summaries": "Summary TableSummary",
    "featkit._io.processes": "CommandFailed",
    "featkit._tables.api": "Table",
    "featkit._tables.formats.registry": "ReadPolicy",
    "featkit._commands.pack": "AudioPackSummary PackSummary",
    "featkit._frontend.module": "FrontEndModule",
}


def _find(name: str) -> Any:
    name = {"Policy": "ReadPolicy"}.get(name, name)
    if not name.startswith("_"):
        homes = [home for home, names in _HOMES.items() if name in names.split()]
        for module in map(importlib.import_module, [*homes, "featkit", "featkit.training"]):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(name)


def register() -> None:
    names = [f"training.{name}" for name in _FORMER_IN_TRAINING]
    for package, modules in _FORMER.items():
        for spelling in (package, f"_{package}") if package == "jobs" else (package,):
            names += [spelling, *(f"{spelling}.{module}" for module in modules.split())]
    for name in [*names, *_FORMER_PRIVATE.split()]:
        sys.modules[f"featkit.{name}"] = stub = ModuleType(f"featkit.{name}")
        vars(stub)["__getattr__"] = _find
