"""`--model`: from a model's own config to the values of a front end."""

import glob
import gzip
import json
import logging
import os
import tarfile
import zlib
from typing import IO, Any

from featkit._errors import DataError
from featkit._inputs.models import toolkits
from featkit._inputs.models.hugging_face import from_transformers
from featkit._inputs.models.section import BY_FLAGS, Model, Section
from featkit._streams.inputs import Inputs

_log = logging.getLogger(__name__)

_NAMES = (
    *("preprocessor_config.json", "processor_config.json"),
    *("model_config.yaml", "config.yaml", "train.yaml"),
)
_LARGEST = 2**26  # bytes. An ESPnet config lists every token.


def read_model(name: str, inputs: Inputs, *, with_statistics: bool) -> Model:
    """`name` is a config, a .nemo file, or a folder with a config."""
    if os.path.isdir(path := name):
        found = [x for x in _NAMES if os.path.exists(os.path.join(name, x))]
        if not found and len(found := glob.glob("*.nemo", root_dir=name)) != 1:
            raise DataError(
                f"{name} holds none of {', '.join(_NAMES)}, nor one .nemo file",
                "Name the config itself.",
            )
        path = os.path.join(name, found[0])
    elif not os.path.exists(name):
        hint = "Nothing is downloaded: give the model's folder or config, or a --preset."
        raise DataError(f"there is no file or folder {name}", hint)
    with inputs.open(path) as file:
        model = _front_end(Section(path, _parsed(file, path)))
    if not (model.statistics and with_statistics):
        return model._replace(statistics="")
    # A config names it as on the machine that the model was trained on.
    beside = os.path.join(os.path.dirname(path), os.path.basename(model.statistics))
    if model.statistics == toolkits.FUNASR_STATISTICS and not os.path.exists(beside):
        _log.warning("there is no %s, so no CMVN is applied unless --global-cmvn is given", beside)
        return model._replace(statistics="")
    return model._replace(statistics=beside if os.path.exists(beside) else model.statistics)


def _parsed(file: IO[bytes], path: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """It takes a tuple for a list."""

    as_list: Any = Loader.construct_yaml_seq
    Loader.add_constructor("tag:yaml.org,2002:python/tuple", as_list)
    try:
        if path.endswith(".nemo"):
            with tarfile.open(fileobj=file, mode="r:*") as archive:
                own = (x for x in archive if os.path.basename(x.name) == "model_config.yaml")
                if not (config := next(map(archive.extractfile, own), None)):
                    raise ValueError("it holds no model_config.yaml")
                data = config.read(_LARGEST + 1)
        else:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise ValueError("it is far too large for a config")
        return json.loads(data) if path.lower().endswith(".json") else yaml.load(data, Loader)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile):
        hint = "Was all of it downloaded, and not just a pointer to it?"
        raise DataError(f"{path} cannot be read as a tar archive, which a .nemo is", hint) from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split()).replace('in "<byte string>", ', "in ")
        raise DataError(f"{path} cannot be read as a config: {cause:.300}") from None


def _front_end(root: Section) -> Model:
    if "feature_extractor_type" in root:
        return from_transformers(root)
    if "feature_extractor" in root:
        return from_transformers(root.inner("feature_extractor"))
    if "frontend" in root or "frontend_conf" in root:
        funasr = dict.fromkeys(("WavFrontend", "wav_frontend"), toolkits.from_funasr)
        read = root.choice("frontend", "default", {"default": toolkits.from_espnet} | funasr)
        return read(root.inner("frontend_conf"))  # type: ignore[no-any-return]
    if "dataset_conf" in root:
        return toolkits.from_wenet(root.inner("dataset_conf"))
    if "preprocessor" not in root and isinstance(root.peek("model"), dict):
        root = root.inner("model")
    if "preprocessor" in root:
        return toolkits.from_nemo(root.inner("preprocessor"))
    cause = "it has no front end of transformers, NeMo, ESPnet, WeNet or FunASR"
    raise DataError(f"{root.where}: {cause}", BY_FLAGS)
