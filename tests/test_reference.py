"""The pages in docs/reference are current, and the help texts and docstrings that they come from are complete."""

import inspect
import re
from pathlib import Path

import pytest

import nnunet_ext
from nnunet_ext.cli import create_parser
from scripts import generate_reference

ROOT = Path(__file__).parents[1]
# A literal key of os.environ, the value of a constant named *_ENV_VAR, or any name with the package's prefix.
ENVIRONMENT_VARIABLE = re.compile(
    r"""(?:environ(?:\[|\.\w+\(|, )|getenv\(|ENV_VAR = )"(\w+)"|"(\w+)" (?:not )?in os\.environ|\b(NNUNET_EXT_\w+)"""
)


@pytest.mark.parametrize("filename", generate_reference.GENERATORS)
def test_generated_page_is_current(filename):
    actual = (generate_reference.OUTPUT_DIRECTORY / filename).read_text(encoding="utf-8")
    assert actual == generate_reference.GENERATORS[filename](), "run scripts/generate_reference.py"


def test_command_arguments_have_help():
    commands = list(generate_reference.iterate_commands(create_parser()))
    assert [parser.prog for parser in commands if not parser.description] == []
    arguments = [(parser.prog, action) for parser in commands for action in generate_reference.list_arguments(parser)]
    assert [f"{command} {action.dest}" for command, action in arguments if not action.help] == []


@pytest.mark.parametrize("name", sorted(set(nnunet_ext.__all__) - {"UserError", "register"}))
def test_api_docstring_is_complete(name):
    definition = getattr(nnunet_ext, name)
    signature, (_, sections) = inspect.signature(definition), generate_reference.parse_docstring(definition)
    assert inspect.Parameter.VAR_KEYWORD not in {parameter.kind for parameter in signature.parameters.values()}
    entries = generate_reference.parse_entries(sections.get("Args") or sections.get("Attributes", ""))
    assert {name for names in entries for name in names.split(", ")} == set(signature.parameters)
    if inspect.isfunction(definition):
        assert "Raises" in sections
        assert "Returns" in sections or signature.return_annotation is None


def test_environment_table_is_complete():
    sources = [
        path.read_text(encoding="utf-8") for path in [*ROOT.glob("nnunet_ext/**/*.py"), ROOT / "tests/conftest.py"]
    ]
    used = {"".join(groups) for source in sources for groups in ENVIRONMENT_VARIABLE.findall(source)}
    page = (ROOT / "docs" / "reference" / "environment.md").read_text(encoding="utf-8")
    documented = {
        name for cell in re.findall(r"^\|([^|]*)", page, re.MULTILINE) for name in re.findall(r"`(\w+)`", cell)
    }
    assert used - documented == set()
    assert {name for name in documented if name.startswith("NNUNET_EXT_")} - used == set()
