import inspect

import pytest

from decisiontool import Workspace

METHODS = {
    name: method
    for name, method in inspect.getmembers(Workspace, inspect.isfunction)
    if not name.startswith("_")
}

# These pass their other keywords on. Each has arguments that are otherwise valid.
FORWARDING = {"decide": ["text"], "import_log": [[]], "learn": [[]], "log_outcomes": [[]]}


def test_every_public_method_has_a_docstring_and_names_its_parameters():
    assert {"train", "evaluate", "fit_policy", *FORWARDING} <= METHODS.keys()
    for name, method in METHODS.items():
        signature = inspect.signature(method)
        kinds = {parameter.kind for parameter in signature.parameters.values()}
        assert method.__doc__, name
        assert signature.return_annotation is not inspect.Signature.empty, name
        assert (inspect.Parameter.VAR_KEYWORD in kinds) == (name in FORWARDING), name


def test_a_misspelt_keyword_raises_type_error_and_creates_nothing(workspace):
    for name in METHODS:
        with pytest.raises(TypeError, match="misspelt"):
            getattr(workspace, name)(*FORWARDING.get(name, ()), misspelt=1)
    assert not workspace.path.exists()
