"""What identifies how a trainer class trains: its revision, its settings and a digest of the user's code."""

import ast
import dataclasses
import functools
import inspect
import linecache
import logging
import os
import re
import sys
import sysconfig
from collections.abc import Mapping, Set
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypedDict

from nnunet_ext.formats.plans import Plans, get_windowed_channels
from nnunet_ext.formats.provenance import compute_json_digest

_FRAMEWORK_PACKAGES = ("nnunet_ext", "nnunetv2", "builtins", "abc", "typing")
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SETTINGS = """steps seed mirroring finetune peak_learning_rate schedule augmentation batch_norm network_class
network_options loss_class"""
# Class attributes that change neither the weights nor the predictions, and those that Python maintains.
_IGNORED_ATTRIBUTES = re.compile(
    r"seconds_between_checkpoints|cuda_graphs|_abc_impl|__(module|doc|dict|weakref|firstlineno|static_attributes"
    r"|annotat\w+|dataclass_\w+|slotnames|orig_bases|parameters|abstractmethods|match_args|replace|classdictcell)__"
)

logger = logging.getLogger(__name__)


class TrainerIdentity(TypedDict):
    """The keyword arguments of ``FoldProvenance``. Without user code, the name and ``revision`` determine the rest."""

    revision: int
    trainer_settings: dict[str, Any] | None
    trainer_code: str | None


def get_trainer_identity(trainer: type, plans: Plans, configuration: str) -> TrainerIdentity:
    """Return the identity of any subclass of ``nnUNetTrainer`` on these plans.

    The revision of a trainer of nnunet-ext is one higher on a recipe's plans, whose window the augmentation follows.
    The digest covers the user's classes, and all of the user's functions, classes and constants that they refer to.
    It ignores comments, docstrings, formatting, file locations and unrelated definitions in the same file.
    """
    revision = 1
    if any(_get_package(base) == "nnunet_ext" for base in trainer.__mro__):
        revision = getattr(trainer, "revision", 1) + bool(get_windowed_channels(plans, configuration))
    if not (user_classes := list_user_classes(trainer)):
        return TrainerIdentity(revision=revision, trainer_settings=None, trainer_code=None)
    describer = _CodeDescriber({_get_package(base) for base in user_classes})
    try:
        settings = {name: describer.describe_value(getattr(trainer, name, None)) for name in _SETTINGS.split()}
        describer.describe_value(user_classes)
    except (RecursionError, SyntaxError, ValueError) as error:  # such as a container that contains itself
        logger.warning("Changes to the code of %s cannot be detected: %r", trainer.__name__, error)
        return TrainerIdentity(revision=revision, trainer_settings=None, trainer_code=None)
    code_digest = compute_json_digest(describer.definitions)
    return TrainerIdentity(revision=revision, trainer_settings=settings, trainer_code=code_digest)


def list_user_classes(trainer: type) -> list[type]:
    """Return the classes in ``trainer``'s method resolution order that are neither nnU-Net's nor nnunet-ext's."""
    classes = [base for base in trainer.__mro__ if not vars(base).get("_is_derived")]  # Suffixes only set attributes.
    return [base for base in classes if _get_package(base) not in _FRAMEWORK_PACKAGES]


def has_custom_split(trainer: type) -> bool:
    """Return whether a user's class overrides ``do_split``, so that the other folds' splits are unknown."""
    return any("do_split" in vars(base) for base in list_user_classes(trainer))


def _get_package(definition: Any) -> str:
    name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
    return (name or "").partition(".")[0]


class _CodeDescriber:
    """Converts live objects to JSON, since nnU-Net unloads a trainer's module and a notebook has none.

    ``definitions`` collects the content of each user-defined class and function, in the order of first reference.
    """

    def __init__(self, user_packages: set[str]) -> None:
        self.definitions: list[Any] = []
        self._user_packages = user_packages
        self._visited: dict[int, Any] = {}

    def describe_value(self, value: Any) -> Any:
        if callable(value) and not isinstance(value, type) and hasattr(value, "__wrapped__"):
            return self.describe_value(value.__wrapped__)  # The decorator's name is in the function's syntax.
        match value:
            case None | bool() | int() | str():
                return value
            case float():
                return repr(float(value))  # Records compare numbers with a tolerance, and JSON has no infinity.
            case type() | FunctionType():
                if self._is_user_code(value) and self._visit_object(value):
                    describe: Any = self._describe_class if isinstance(value, type) else self._describe_function
                    self.definitions.append(describe(value))
                return value.__name__
            case MethodType() | staticmethod() | classmethod():
                return self.describe_value(value.__func__)
            case property():
                return self.describe_value([value.fget, value.fset])
            case functools.partial():
                return self.describe_value([value.func, value.args, value.keywords])
            case functools.cached_property():
                return self.describe_value(value.func)
            case ModuleType():
                return value.__name__
            case os.PathLike():  # A path is often derived from the file's location.
                return "path"
            case Mapping() if value is not os.environ:
                return {str(self.describe_value(key)): self.describe_value(item) for key, item in value.items()}
            case Set():
                return sorted(map(self.describe_value, value), key=str)
            case list() | tuple():
                return [self.describe_value(item) for item in value]
        if dataclasses.is_dataclass(value):  # A later release may add fields, so defaults are omitted.
            fields = [(field, getattr(value, field.name)) for field in dataclasses.fields(value)]
            return self.describe_value([type(value), {f.name: item for f, item in fields if item is not f.default}])
        if self._is_user_code(type(value)):
            state = getattr(value, "__dict__", None) if self._visit_object(value) else None
            return self.describe_value([type(value), state])
        return self.describe_value(value.tolist()) if hasattr(value, "tolist") else self._describe_object(value)

    def _describe_object(self, value: Any) -> str:
        """The representation of a layer or loss has its options. That of other objects may have transient state."""
        is_module = any(base.__qualname__ == "Module" for base in type(value).__mro__)
        return re.sub(r" at 0x\w+", "", repr(value)) if is_module or isinstance(value, range) else type(value).__name__

    def _describe_class(self, class_: type) -> Any:
        attributes = {name: value for name, value in vars(class_).items() if not _IGNORED_ATTRIBUTES.fullmatch(name)}
        methods = [inspect.unwrap(value) for value in attributes.values() if isinstance(value, FunctionType)]
        variables = set().union(*(_find_variables(_read_source(m.__code__)) for m in methods if hasattr(m, "__code__")))
        constants = {name: attributes[name] for name in sorted(attributes.keys() - variables)}
        return self.describe_value([class_.__bases__, constants])

    def _describe_function(self, function: FunctionType) -> Any:
        """Return the function's syntax, its defaults, and the values of the outer names that it uses."""
        syntax, names = _parse_function(function.__code__)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
        names = [name for name in names if name not in _find_variables(_read_source(function.__code__))]
        references = {name: scope[name] for name in names if name in scope and not name.startswith("__")}
        for name, module in list(references.items()):
            if isinstance(module, ModuleType) and self._is_user_code(module):
                references[name] = {key: vars(module)[key] for key in names if key in vars(module) and key != name}
        return [syntax, self.describe_value([references, function.__defaults__, function.__kwdefaults__])]

    def _is_user_code(self, definition: Any) -> bool:
        """That is the trainer's own package, wherever it is installed, and any module that is not installed."""
        package = _get_package(definition)
        if package in _FRAMEWORK_PACKAGES or package in self._user_packages:
            return package in self._user_packages
        if package not in sys.modules:
            return True
        file = getattr(sys.modules[package], "__file__", None)
        return file is not None and not file.startswith(_LIBRARY_DIRECTORIES) and "-packages" not in file

    def _visit_object(self, value: Any) -> bool:
        is_new = id(value) not in self._visited
        self._visited[id(value)] = value
        return is_new


def _parse_function(code: CodeType) -> tuple[str, list[str]]:
    """Return a function's normalized source, or its bytecode if it has no source, and the sorted names in it."""
    nested = [_parse_function(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    names = sorted({*code.co_names, *code.co_freevars}.union(*(inner_names for _, inner_names in nested)))
    for node in _list_function_nodes(_read_source(code)):
        first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        if first_line == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name:
            return ast.unparse(node), names
    constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
    return repr((code.co_code, constants, nested)), names


def _read_source(code: CodeType) -> str:
    linecache.checkcache(code.co_filename)
    return "".join(linecache.getlines(code.co_filename))


@functools.lru_cache(8)
def _find_variables(source: str) -> set[str]:
    """Return the names that functions in ``source`` modify, such as a list of losses. Their values are no settings."""
    names: set[str] = set()
    for function in _list_function_nodes(source):
        nodes = list(ast.walk(function))
        local_names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for node in nodes:
            match node:
                case ast.Global() | ast.Nonlocal():
                    names.update(node.names)
                case ast.Subscript(target, _, ast.Store()) | ast.Attribute(target, "append" | "extend"):
                    names.update({getattr(target, "id", None) or getattr(target, "attr", "")} - local_names)
    return names


@functools.lru_cache(8)
def _list_function_nodes(source: str) -> list[Any]:
    """Parse ``source``, and return its functions without their docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return [node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]
