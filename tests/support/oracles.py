"""What a machine may lack: Kaldi and other programs, folders of audio, a model, and some packages.

A test starts without any of them, as on a bare machine, and gets those that it declares:
`kaldi_program(name)`, `program(name)`, `need(package)`, or a fixture that calls `folder`.
So an undeclared use fails everywhere. `oracle_hooks.py` ties this to pytest. Outside pytest nothing
is hidden, and these functions only look.
"""

import builtins
import contextlib
import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

# Kaldi's pattern matters only where it is on the PATH. All of KALDI_BIN is hidden anyway.
PROGRAMS = {
    "sox": "soxi?",
    "ffmpeg": "ffmpeg|ffprobe",
    "flac": "flac",
    "qemu": "qemu-aarch64",
    "kaldi": r".*(-feats|-cmvn).*|(feat|wav|gmm|matrix)-.*|copy-(matrix|vector)"
    r"|extract-(feature-)?segments|add-deltas",
}
_TORCH = {"torch", "torchaudio", "triton"}
_DASK = {"dask", "distributed"}
# Each optional package, and those that come with it.
PACKAGES = {
    **dict.fromkeys(_TORCH, _TORCH),
    **dict.fromkeys(_DASK, _DASK),
    "lhotse": {"lhotse", "kaldi_native_io", *_TORCH},
    "kaldi_native_io": {"kaldi_native_io"},
    "transformers": {"transformers", "accelerate", "sentencepiece", *_TORCH},
    "accelerate": {"accelerate", *_TORCH},
    "lightning": {"lightning", *_TORCH},
    **{name: {name} for name in ("atheris", "librosa", "matplotlib", "pyarrow", "webdataset")},
    "sentencepiece": {"sentencepiece"},
    "lilcom": {"lilcom"},
    # It imports torch if that is installed, and takes a hidden transformers for an imported one.
    "datasets": {"datasets", "pyarrow", "transformers", *_TORCH},
}
_VARIABLES = (
    "KALDI_BIN",
    "FEATKIT_SPEECH",
    "FEATKIT_SAMPLES",
    "FEATKIT_KALDI_SCRIPTS",
    "FEATKIT_WHISPER",
    "FEATKIT_WAV2VEC2",
    "FEATKIT_AARCH64",
    "FEATKIT_TOOLKITS",
)
_SITE = """import os, sys
sys.modules.update(dict.fromkeys(os.environ.get("UNDECLARED_PACKAGES", "").split()))
"""

_machine = None


class Missing(pytest.skip.Exception):
    """The only skip that is let through."""


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI must not skip it")
    raise Missing(f"{what} is missing", allow_module_level=True)


def _setting(variable):
    return (_machine.environ if _machine else os.environ).get(variable, "")


def _declare(oracle):
    if _machine and oracle:
        _machine.reveal(oracle)


def _oracle_of(name):
    return next((oracle for oracle, names in PROGRAMS.items() if re.fullmatch(names, name)), None)


def program(name):
    """Its path. From here on it is also on the PATH, for scripts and for featkit itself."""
    path = shutil.which(name, path=_setting("PATH")) or missing(name)
    _declare(_oracle_of(name))
    return path


def kaldi_program(name):
    """Its path, in KALDI_BIN or on the PATH. From here on all of Kaldi is on the PATH."""
    path = shutil.which(name, path=_setting("KALDI_BIN")) or program(name)
    _declare("kaldi")
    return path


def need(package):
    """From here on it can be imported, in this process and in those that it starts."""
    if not importlib.util.find_spec(package):
        missing(package)
    if package in PACKAGES:
        _declare(package)


def folder(variable, *, is_optional=False):
    """A test that goes on without an optional one has not declared it, and need not skip."""
    path = Path(_setting(variable) or missing(f"the folder {variable}"))
    assert path.is_dir(), f"{variable}={path} is not a folder"
    _declare(None if is_optional else variable)
    return path.resolve()


class Machine:
    """Knows where the oracles are, and which of them the test in hand has declared."""

    def __init__(self, scratch, *, bare):
        self._scratch, self.declared = scratch, set()
        self._path = os.pathsep.join(map(self._without_oracles, enumerate(os.get_exec_path())))
        (scratch / "sitecustomize.py").write_text(_SITE)
        self.environ = {k: v for k, v in os.environ.items() if k not in _VARIABLES}
        if bare:
            self.environ["PATH"] = self._path
            sys.modules.update(dict.fromkeys(PACKAGES))
        else:  # Tests run in folders of their own.
            self.environ |= {k: os.path.abspath(v) for k in _VARIABLES if (v := os.getenv(k))}

    def _without_oracles(self, numbered):
        """A folder of the PATH as links, with those to each oracle set apart."""
        number, original = numbered
        paths = list(Path(original).absolute().glob("*"))
        if not any(_oracle_of(path.name) for path in paths):
            return original
        for path in paths:
            links = self._scratch / "bin" / (_oracle_of(path.name) or str(number))
            links.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (links / path.name).symlink_to(path)
        return str(self._scratch / "bin" / str(number))

    @contextlib.contextmanager
    def hiding(self, *, but=(), imports_declare=False):
        real_import = builtins.__import__

        # sys.modules is left alone, since a package such as torch cannot be loaded twice.
        def guarded_import(name, globals=None, locals=None, fromlist=(), level=0):
            package = name.partition(".")[0]
            if not level and package in self._undeclared():
                importer = (globals or {}).get("__name__", "tests").partition(".")[0]
                if importer in ("tests", "featkit"):
                    if not imports_declare:
                        message = f"{package} is hidden until the test calls need({package!r})"
                        raise ModuleNotFoundError(message, name=package)
                    need(package)
            return real_import(name, globals, locals, fromlist, level)

        with pytest.MonkeyPatch.context() as self._patch:
            self.declared = set()
            self._patch.setattr(sys.modules[__name__], "_machine", self)
            self._patch.setattr(builtins, "__import__", guarded_import)
            self._patch.setenv("PATH", self._path)
            self._patch.setenv("PYTHONPATH", str(self._scratch), prepend=os.pathsep)
            self._patch.setenv("UNDECLARED_PACKAGES", " ".join(PACKAGES))
            # featkit would tell of a GPU that it cannot use for want of torch.
            self._patch.setenv("CUDA_VISIBLE_DEVICES", "")
            for variable in _VARIABLES:
                self._patch.delenv(variable, raising=False)
            for oracle in but:
                self.reveal(oracle)
            yield

    def _undeclared(self):
        return set(PACKAGES).difference(*(PACKAGES.get(name, ()) for name in self.declared))

    def reveal(self, oracle):
        if oracle in self.declared:
            return
        if "torch" in PACKAGES.get(oracle, ()) and "torch" in self._undeclared():
            self._restore("CUDA_VISIBLE_DEVICES")
        self.declared.add(oracle)
        self._patch.setenv("UNDECLARED_PACKAGES", " ".join(self._undeclared()))
        if oracle in _VARIABLES:
            self._restore(oracle)
        if oracle in PROGRAMS:
            self._patch.setenv("PATH", str(self._scratch / "bin" / oracle), prepend=os.pathsep)
        if oracle == "kaldi" and "KALDI_BIN" in self.environ:
            self._restore("KALDI_BIN")
            self._patch.setenv("PATH", self.environ["KALDI_BIN"], prepend=os.pathsep)

    def _restore(self, variable):
        self._patch.delenv(variable, raising=False)
        if variable in self.environ:
            self._patch.setenv(variable, self.environ[variable])
