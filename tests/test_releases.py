"""A program that was written against an earlier release still finds every name that it uses."""

from pathlib import Path

import pytest
import yaml

import rmkit
from rmkit.app.table import COMMANDS
from rmkit.results.files import plain
from rmkit.results.findings import REGISTRY

# Defaults that were changed because users gain by it. The changelog gives each one's upgrade step.
NEW_DEFAULTS = dict.fromkeys(f"{role}_key_variable" for role in ("judge", "reward", "served", "generator"))


@pytest.fixture(params=sorted(Path(__file__).with_name("releases").glob("*.yaml")), ids=lambda file: file.stem)
def release(request):
    return yaml.safe_load(request.param.read_text())


def test_python_names_and_finding_codes_stay(release):
    assert set(release["python"]) <= set(rmkit.__all__)
    assert set(release["findings"]) <= set(REGISTRY)


def test_options_stay_with_their_defaults_and_no_new_one_is_required(release):
    for command, released in release["commands"].items():
        fields = COMMANDS[command].options.model_fields
        today = {name: "required" if field.is_required() else plain(field.default) for name, field in fields.items()}
        wanted = {name: NEW_DEFAULTS.get(name, default) for name, default in released.items()}
        assert {name: today.get(name, "gone") for name in released} == wanted
        assert "required" not in [today[name] for name in today.keys() - released.keys()]
