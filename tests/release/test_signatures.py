"""A call that the release took is still taken."""

import json
import subprocess
import sys

import pytest

import featkit
from tests.support.oracles import need

SCRIPT = """import featkit, featkit.training, inspect, json
found = {}
for package in (featkit, featkit.training):
    for name in package.__all__:
        value = getattr(package, name)
        if callable(value) and not (isinstance(value, type) and issubclass(value, Exception)):
            parameters = inspect.signature(value).parameters.values()
            found[name] = [[x.name, x.kind.name, x.default is x.empty] for x in parameters]
print(json.dumps(found))"""


@pytest.mark.slow
def test_every_public_parameter_keeps_its_name_and_place(release, tree):
    need("torch")
    old, new = (
        json.loads(subprocess.check_output([sys.executable, "-P", "-c", SCRIPT], env=x.environment))
        for x in (release, tree)
    )
    assert {"extract_fbank", "FeatureDataset"} <= old.keys()
    for function, parameters in old.items():
        placed = [x[:2] for x in parameters if x[1].startswith("POSITIONAL")]
        assert [x[:2] for x in new[function][: len(placed)]] == placed, function
        names = {name for name, *_ in new[function]}
        assert {name for name, kind, _ in parameters if kind == "KEYWORD_ONLY"} <= names, function
        required = [
            {name for name, kind, is_needed in side if is_needed and not kind.startswith("VAR")}
            for side in (parameters, new[function])
        ]
        assert required[1] <= required[0], function


def test_a_misspelt_keyword_is_a_type_error():
    with pytest.raises(TypeError, match=r"convert\(\) got an unexpected keyword argument 'job'"):
        featkit.convert("in.ark", "out.ark", job=2)
