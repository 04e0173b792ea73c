"""`--model`: from a model's own config to the values of a front end."""

import glob
import gzip
import json
import logging
import math
import os
import tarfile
import zlib
from typing import IO, TYPE_CHECKING, Any

from featkit._errors import DataError
from featkit._frontend.models import toolkits
from featkit._frontend.models.hugging_face import from_transformers
from featkit._frontend.models.section import USE_FLAGS_HINT, ConfigSection, ModelFrontEnd
from featkit._io.inputs import Inputs

if TYPE_CHECKING:
    import yaml

_log = logging.getLogger(__name__)

_PROCESSOR = "processor_config.json"
_NESTED = "feature_extractor", "audio_processor"  # where that may hold its extractor
_NAMES = "preprocessor_config.json", _PROCESSOR, "model_config.yaml", "config.yaml", "train.yaml"
_LARGEST = 2**26  # bytes. An ESPnet config lists every token.
_MOST_ALIASED = 1_000_000  # values that the aliases of a YAML file may stand for


def read_model(name: str, inputs: Inputs, *, with_cmvn: bool) -> ModelFrontEnd:
    """`name` is a config, a .nemo file, or a folder with a config."""
    if not os.path.exists(name):
        hint = "Nothing is downloaded: give the model's folder or config, or a --preset."
        raise DataError(f"there is no file or folder {name}", hint)
    path = _config_in(name, inputs) if os.path.isdir(name) else name
    model = _front_end(_read(path, inputs))
    if not (model.cmvn_file and with_cmvn):
        return model._replace(cmvn_file="")
    statistics = _statistics(model.cmvn_file, os.path.dirname(path) or os.curdir, inputs)
    # FunASR only opens a file, so the name must not be taken for a command or a specifier.
    if statistics and ("|" in statistics or not os.path.isfile(statistics)):
        cause = f"{path}: its CMVN is to come from {statistics:.200}, which is no plain file here"
        raise DataError(cause, "Give the file with --global-cmvn.")
    return model._replace(cmvn_file=statistics)


def _config_in(folder: str, inputs: Inputs) -> str:
    # transformers takes the extractor from a processor's config, if it is nested in that.
    processor = os.path.join(folder, _PROCESSOR)
    if os.path.exists(processor) and any(map(_read(processor, inputs).peek, _NESTED)):
        return processor
    found = [x for x in _NAMES if os.path.exists(os.path.join(folder, x))]
    if not found and len(found := glob.glob("*.nemo", root_dir=folder)) != 1:
        raise DataError(
            f"{folder} holds none of {', '.join(_NAMES)}, nor one .nemo file",
            "Name the config itself.",
        )
    return os.path.join(folder, found[0])


def _statistics(named: str, folder: str, inputs: Inputs) -> str:
    """FunASR's file of CMVN, or nothing. A file of the model's folder beats the one `named`."""
    own = toolkits.FUNASR_STATISTICS
    if os.path.exists(listing := os.path.join(folder, "configuration.json")):
        files = _read(listing, inputs).inner("file_path_metas")
        own = files.inner("frontend_conf").text("cmvn_file")
    if own and os.path.exists(found := os.path.join(folder, own)):
        return found
    if named == toolkits.FUNASR_STATISTICS:
        cause = f"there is no {os.path.join(folder, own)}" if own else f"{listing} names no file"
        _log.warning("%s, so no CMVN is applied unless --global-cmvn is given", cause)
        return ""
    # A config names it as on the machine that the model was trained on.
    beside = os.path.join(folder, os.path.basename(named))
    return beside if os.path.exists(beside) else os.path.join(os.curdir, named)


def _read(path: str, inputs: Inputs) -> ConfigSection:
    with inputs.open(path) as file:
        return ConfigSection(path, _parsed(file, path))


def _parsed(file: IO[bytes], path: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """It takes a tuple for a list."""

        def construct_document(self, node: yaml.Node) -> Any:
            _refuse_huge_aliases(node)
            return super().construct_document(node)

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


def _refuse_huge_aliases(root: "yaml.Node") -> None:
    """Aliases of aliases grow exponentially, once they are merged with `<<` or printed."""
    sizes: dict[int, float] = {}

    def size(node: Any) -> float:
        """The values in it, with every alias written out."""
        if isinstance(node, tuple):  # a key and its value
            return size(node[0]) + size(node[1])
        if id(node) not in sizes:
            sizes[id(node)] = math.inf  # That is its size if it holds itself.
            sizes[id(node)] = 1 + (sum(map(size, node.value)) if node.id != "scalar" else 0.0)
        return sizes[id(node)]

    if size(root) - len(sizes) > _MOST_ALIASED:
        raise ValueError(f"its aliases stand for more than {_MOST_ALIASED:,} values")


def _front_end(root: ConfigSection) -> ModelFrontEnd:
    if "feature_extractor_type" in root:
        return from_transformers(root)
    for name in filter(root.peek, _NESTED):
        return from_transformers(root.inner(name))
    if toolkits.is_funasr_speaker_model(root):
        return toolkits.from_funasr(root)
    if "frontend" in root or "frontend_conf" in root:
        readers = {"default": toolkits.from_espnet}
        readers |= dict.fromkeys(toolkits.FUNASR_FRONT_ENDS, toolkits.from_funasr)
        model: ModelFrontEnd = root.choice("frontend", "default", readers)(root)
        return model
    if "dataset_conf" in root:
        return toolkits.from_wenet(root)
    if toolkits.is_espnet_recipe(root):
        return toolkits.from_espnet(root)
    if "preprocessor" not in root and isinstance(root.peek("model"), dict):
        root = root.inner("model")
    if "preprocessor" in root:
        return toolkits.from_nemo(root)
    cause = "it has no front end of transformers, NeMo, ESPnet, WeNet or FunASR"
    raise DataError(f"{root.where}: {cause}", USE_FLAGS_HINT)
