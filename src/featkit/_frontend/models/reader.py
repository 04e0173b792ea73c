"""Finding a model's config, parsing it safely, and telling which toolkit wrote it."""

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

_PROCESSOR_CONFIG = "processor_config.json"
_NEMO_CONFIG = "model_config.yaml"
# In a model's folder, the first of these that exists is its config.
_CONFIG_NAMES = (
    "preprocessor_config.json",
    _PROCESSOR_CONFIG,
    _NEMO_CONFIG,
    "config.yaml",
    "train.yaml",
)
_NESTED_EXTRACTORS = "feature_extractor", "audio_processor"  # within a processor's config
_MOST_CONFIG_BYTES = 2**26  # It is so large because an ESPnet config lists every token.
_MOST_ALIASED_VALUES = 1_000_000


def read_model(name: str, inputs: Inputs, *, with_cmvn: bool) -> ModelFrontEnd:
    """Read the front end of a model. `name` is a config, a .nemo file, or a folder with either.

    With `with_cmvn`, the result names the model's file of global CMVN, if it has one.
    """
    if not os.path.exists(name):
        hint = "Nothing is downloaded: give the model's folder or config, or a --preset."
        raise DataError(f"there is no file or folder {name}", hint)
    path = _find_config(name, inputs) if os.path.isdir(name) else name
    model = _translate(_read_config(path, inputs))
    if not (model.cmvn_file and with_cmvn):
        return model._replace(cmvn_file="")
    cmvn_file = _find_funasr_cmvn(model.cmvn_file, os.path.dirname(path) or os.curdir, inputs)
    # FunASR only opens a file, so the name must not be taken for a command or a specifier.
    if cmvn_file and ("|" in cmvn_file or not os.path.isfile(cmvn_file)):
        cause = f"{path}: its CMVN is to come from {cmvn_file:.200}, which is no plain file here"
        raise DataError(cause, "Give the file with --global-cmvn.")
    return model._replace(cmvn_file=cmvn_file)


def read_extractor(extractor: Any) -> ModelFrontEnd:
    """Read the front end of a feature extractor of transformers, as its attributes are now."""
    return from_transformers(ConfigSection(type(extractor).__name__, extractor.to_dict()))


def _translate(root: ConfigSection) -> ModelFrontEnd:
    """Tell the toolkit by the names in its config, and hand the config to that toolkit's reader."""
    if "feature_extractor_type" in root:
        return from_transformers(root)
    for name in _NESTED_EXTRACTORS:
        if root.peek(name):
            return from_transformers(root.subsection(name))
    if toolkits.is_funasr_speaker_model(root):
        return toolkits.from_funasr(root)
    if "frontend" in root or "frontend_conf" in root:  # FunASR took this layout from ESPnet.
        readers = {"default": toolkits.from_espnet}
        readers |= dict.fromkeys(toolkits.FUNASR_FRONT_ENDS, toolkits.from_funasr)
        read = root.choice("frontend", "default", readers)
        return read(root)
    if "dataset_conf" in root:
        return toolkits.from_wenet(root)
    if toolkits.is_espnet_recipe(root):
        return toolkits.from_espnet(root)
    if "preprocessor" not in root and isinstance(root.peek("model"), dict):
        root = root.subsection("model")  # A NeMo recipe has the model's config one level down.
    if "preprocessor" in root:
        return toolkits.from_nemo(root)
    cause = "it has no front end of transformers, NeMo, ESPnet, WeNet or FunASR"
    raise DataError(f"{root.where}: {cause}", USE_FLAGS_HINT)


def _find_config(folder: str, inputs: Inputs) -> str:
    # transformers prefers an extractor that is nested in the processor's config.
    processor_path = os.path.join(folder, _PROCESSOR_CONFIG)
    if os.path.exists(processor_path):
        processor = _read_config(processor_path, inputs)
        if any(processor.peek(name) for name in _NESTED_EXTRACTORS):
            return processor_path
    for name in _CONFIG_NAMES:
        path = os.path.join(folder, name)
        if os.path.exists(path):
            return path
    nemo_files = glob.glob("*.nemo", root_dir=folder)
    if len(nemo_files) != 1:
        raise DataError(
            f"{folder} holds none of {', '.join(_CONFIG_NAMES)}, nor one .nemo file",
            "Name the config itself.",
        )
    return os.path.join(folder, nemo_files[0])


def _find_funasr_cmvn(from_config: str, folder: str, inputs: Inputs) -> str:
    """Return the file of CMVN that FunASR would use for the model in `folder`, or "" for none.

    That is the one which the folder's configuration.json lists, or am.mvn if there is no such
    list. Only if that file is missing does the name `from_config` count.
    """
    in_folder = toolkits.FUNASR_CMVN_FILE
    listing = os.path.join(folder, "configuration.json")
    if os.path.exists(listing):
        files = _read_config(listing, inputs).subsection("file_path_metas")
        in_folder = files.subsection("frontend_conf").text("cmvn_file")
    path = os.path.join(folder, in_folder)
    if in_folder and os.path.exists(path):
        return path
    if from_config == toolkits.FUNASR_CMVN_FILE:  # The config names no other.
        cause = f"there is no {path}" if in_folder else f"{listing} names no file"
        _log.warning("%s, so no CMVN is applied unless --global-cmvn is given", cause)
        return ""
    # The config has the path on the machine that the model was trained on.
    beside_config = os.path.join(folder, os.path.basename(from_config))
    return beside_config if os.path.exists(beside_config) else os.path.join(os.curdir, from_config)


def _read_config(path: str, inputs: Inputs) -> ConfigSection:
    with inputs.open(path) as file:
        return ConfigSection(path, _parse(file, path))


def _parse(file: IO[bytes], path: str) -> object:
    """Parse JSON, YAML, or the YAML inside a .nemo file."""
    import yaml

    try:
        data = (
            _config_in_nemo(file) if path.endswith(".nemo") else file.read(_MOST_CONFIG_BYTES + 1)
        )
        if len(data) > _MOST_CONFIG_BYTES:
            raise ValueError("it is far too large for a config")
        return json.loads(data) if path.lower().endswith(".json") else _parse_yaml(data)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile):
        hint = "Was all of it downloaded, and not just a pointer to it?"
        raise DataError(f"{path} cannot be read as a tar archive, which a .nemo is", hint) from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split()).replace('in "<byte string>", ', "in ")
        raise DataError(f"{path} cannot be read as a config: {cause:.300}") from None


def _config_in_nemo(file: IO[bytes]) -> bytes:
    with tarfile.open(fileobj=file, mode="r:*") as archive:
        configs = (member for member in archive if os.path.basename(member.name) == _NEMO_CONFIG)
        config = next(map(archive.extractfile, configs), None)
        if not config:
            raise ValueError(f"it holds no {_NEMO_CONFIG}")
        return config.read(_MOST_CONFIG_BYTES + 1)


def _parse_yaml(data: bytes) -> object:
    import yaml

    class Loader(yaml.SafeLoader):
        """Builds only plain data. It takes a tagged Python tuple for a list."""

        def construct_document(self, node: yaml.Node) -> Any:
            _refuse_huge_aliases(node)
            return super().construct_document(node)

    construct_list: Any = Loader.construct_yaml_seq
    Loader.add_constructor("tag:yaml.org,2002:python/tuple", construct_list)
    return yaml.load(data, Loader)


def _refuse_huge_aliases(root: "yaml.Node") -> None:
    """Aliases of aliases grow exponentially, once they are merged with `<<` or printed."""
    sizes: dict[int, float] = {}  # by the id of each distinct node

    def expanded_size(node: Any) -> float:
        """The number of values in a node, with every alias written out."""
        if isinstance(node, tuple):
            key, value = node
            return expanded_size(key) + expanded_size(value)
        if id(node) not in sizes:
            sizes[id(node)] = math.inf  # A node that holds itself will find this.
            children = () if node.id == "scalar" else node.value
            sizes[id(node)] = 1.0 + sum(map(expanded_size, children))
        return sizes[id(node)]

    if expanded_size(root) - len(sizes) > _MOST_ALIASED_VALUES:
        raise ValueError(f"its aliases stand for more than {_MOST_ALIASED_VALUES:,} values")
