"""The naming rules of CONTRIBUTING.md, checked on the source of the package, the tests and the scripts."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = [path for name in ("nnunet_ext", "tests", "measurements", "scripts") for path in (ROOT / name).rglob("*.py")]
VERBS = set(Path(__file__).with_name("verbs.txt").read_text(encoding="ascii").split())
# Python's own prefixes for conversions, constructors, copies and event handlers.
CONVENTIONAL_PREFIXES = {"as", "for", "from", "on", "to", "with", "without", "pytest"}
# Hooks of torch, nnU-Net and the standard library, and names that the docs of a release show.
EXEMPT_FUNCTIONS = """main forward backward step state_dict zero_grad train_step validation_step _do_i_compile
checkpoint conv conv_norm up_conv max_pool upsample default learning_rate only_series overlay_png lung_mask
atomic_write atomic_write persistent_load convert_folder evaluate export predict register segment measure train"""
NON_FUNCTION_DECORATORS = {"property", "cached_property", "setter", "fixture", "override"}
NON_UNIT_WORDS = "a an the it its they our so every each all any no none nothing only one two both what other some"
EVERYDAY_WORDS = {"folder", "folders", "wanted", "patience", "ours", "theirs", "refuse", "refuses", "refused"}
EXEMPT_NAMES = re.compile(r"convert_folder|output_folder|dataset_folder|model_folder")
DOCUMENTED_FIELDS = re.compile(r"nnunet_ext/preprocessing/dataset.py:\d+: folder ")


def find_name_violations(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.arg(name) | ast.Name(name, ast.Store()):
                words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])([A-Z])", r"_\1", name).lower())
            case _:
                continue
        if EVERYDAY_WORDS & set(words) and not EXEMPT_NAMES.search(name):
            yield f"{node.lineno}: {name} has an everyday word"
        elif isinstance(node, ast.FunctionDef) and name.startswith("test_") and not is_exempt(node):
            if len(words) < 3 or words[1] in NON_UNIT_WORDS.split():
                yield f"{node.lineno}: {name} is not test_<unit>_<behavior>"
        elif isinstance(node, ast.FunctionDef) and words and not is_exempt(node):
            if not starts_with_verb(words):
                yield f"{node.lineno}: {name} starts with no verb of tests/verbs.txt"
            elif len(words) == 1 and node in tree.body and name.lstrip("_") != "run":
                yield f"{node.lineno}: {name} has no noun"


def is_exempt(function):
    decorators = {ast.unparse(decorator).partition("(")[0].rpartition(".")[2] for decorator in function.decorator_list}
    is_special = function.name.startswith("__") or function.name in EXEMPT_FUNCTIONS.split()
    return is_special or bool(decorators & NON_FUNCTION_DECORATORS)


def starts_with_verb(words):
    """A predicate may be in the third person, as in ``exceeds_limit``."""
    if words[0] in VERBS:
        return True
    stems = {words[0].removesuffix("s"), words[0].removesuffix("es")}
    return len(words) > 1 and (words[0] in CONVENTIONAL_PREFIXES or bool(stems & VERBS))


def test_names_follow_vocabulary_rules():
    violations = [
        f"{path.relative_to(ROOT).as_posix()}:{violation}"
        for path in sorted(FILES)
        for violation in find_name_violations(ast.parse(path.read_text(encoding="utf-8")))
    ]
    violations = [violation for violation in violations if not DOCUMENTED_FIELDS.match(violation)]
    assert not violations, "\n".join(violations)


@pytest.mark.parametrize(
    ("source", "is_valid"),
    [
        ("def get_status(row_count): ...", True),
        ("def exceeds_limit(): ...", True),
        ("def test_reader_rejects_empty_file(): ...", True),
        ("def status(): ...", False),
        ("def digest_of(): ...", False),
        ("def compute(): ...", False),
        ("def get_status(wanted): ...", False),
        ("class OutputFolder: ...", False),
        ("def test_a_file_is_read(): ...", False),
        ("def test_refusals(): ...", False),
    ],
)
def test_find_name_violations_classifies_examples(source, is_valid):
    assert (not list(find_name_violations(ast.parse(source)))) == is_valid
