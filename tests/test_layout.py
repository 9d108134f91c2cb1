"""The import rules of docs/architecture.md, checked on the source."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "nnunet_ext"
LAYERS = """utils architectures acceleration imaging upstream formats datasets trainers dataset_conversion evaluation
preprocessing inference benchmark doctor demo cli discovery"""
FORBIDDEN_DEPENDENCIES = {
    "architectures": {"nnunetv2"},
    **{layer: {"torch", "nnunetv2"} for layer in ("imaging", "formats", "dataset_conversion", "evaluation")},
}
# The classes that nnU-Net documents for use from Python. All its other names are internals.
PUBLIC_NNUNET_NAMES = {"nnUNetTrainer", "nnUNetPredictor", "PlansManager", "ConfigurationManager", "LabelManager"}


def get_module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


TREES = {get_module_name(file): ast.parse(file.read_text(encoding="utf-8")) for file in PACKAGE.rglob("*.py")}
del TREES["nnunet_ext"]  # The API only names the other modules, which import nothing from it but its version.


def iterate_imports(tree):
    """Imports within functions count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (member if member in TREES else node.module for member in members)


IMPORTS = {module: set(iterate_imports(tree)) for module, tree in TREES.items()}


def get_layer(module):
    return module.split(".")[1]


def find_transitive_imports(module):
    visited, pending = set(), [module]
    while pending:
        unvisited = IMPORTS.get(pending.pop(), set()) - visited
        visited |= unvisited
        pending += unvisited
    return visited


def find_upstream_dependencies(tree):
    """Yield each import of nnU-Net's internals, test of its version, and checkpoint extension outside docstrings."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names if alias.name.startswith("nnunetv2"))
            case ast.ImportFrom(module, names) if module.startswith("nnunetv2"):
                yield from (alias.name for alias in names if alias.name not in PUBLIC_NNUNET_NAMES)
            case ast.Name("IS_NNUNET_2_9") | ast.Attribute(attr="IS_NNUNET_2_9"):
                yield "IS_NNUNET_2_9"
            case ast.Compare() if re.search(r"get_nnunet_version|version\('nnunetv2'\)", ast.unparse(node)):
                yield ast.unparse(node)
            case ast.Constant(str(text)) if node not in docstrings:
                yield from re.findall(r"(?<!nnunet_ext)\.(?:pth|safetensors)\b", text)


def test_packages_import_only_lower_layers():
    index = {layer: index for index, layer in enumerate(LAYERS.split())}
    edges = [(module, imported) for module in IMPORTS for imported in IMPORTS[module] if imported in TREES]
    assert [edge for edge in edges if index[get_layer(edge[1])] > index[get_layer(edge[0])]] == []


def test_import_graph_has_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize("layer", FORBIDDEN_DEPENDENCIES)
def test_torch_free_packages_do_not_import_torch(layer):
    for module in (module for module in TREES if get_layer(module) == layer):
        packages = {name.partition(".")[0] for name in find_transitive_imports(module)}
        assert not packages & FORBIDDEN_DEPENDENCIES[layer], module


def test_nnunet_internals_are_confined_to_upstream_package():
    violations = {
        module: dependencies
        for module, tree in TREES.items()
        if get_layer(module) != "upstream" and (dependencies := sorted(set(find_upstream_dependencies(tree))))
    }
    assert violations == {}


@pytest.mark.parametrize(
    "source",
    [
        "import nnunetv2.paths",
        "from nnunetv2.utilities.ddp import AllReduceGrad",
        "extension = 'new' if upstream.IS_NNUNET_2_9 else 'old'",
        "is_new = get_nnunet_version() >= '2.9'",
        "path = f'{name}.safetensors'",
        "paths = directory.glob('*.pth')",
    ],
)
def test_find_upstream_dependencies_detects_violation(source):
    assert list(find_upstream_dependencies(ast.parse(source)))


def test_public_names_are_unique():
    modules_by_name = defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and not node.name.startswith("_"):
                modules_by_name[node.name].append(module)
    for entry_point in ("add_parser", "run", "main"):
        del modules_by_name[entry_point]
    assert {name: modules for name, modules in modules_by_name.items() if len(modules) > 1} == {}
