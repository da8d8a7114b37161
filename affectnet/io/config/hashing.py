"""Content hashes of Python objects. Custom classes and functions are hashed by their source files."""

import ast
import functools
import hashlib
import pickle
import secrets
import site
import sys
import sysconfig
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from affectnet.io.cache import digest_file, digest_json
from affectnet.io.config.arguments import ORIGINAL_CONSTRUCTOR, is_serializable

IMPORT_TIME = time.time()
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_identity_tokens: dict[int, str] = {}


class ContentHash(NamedTuple):
    """The digest of an object, and the custom source files that it covers."""

    digest: str
    source_files: frozenset[Path]

    @property
    def has_edited_source(self) -> bool:
        """Whether a source file changed after affectnet was imported, and so may differ from the loaded code."""
        statuses = (path.stat() for path in self.source_files)
        return any(max(status.st_mtime, status.st_ctime) > IMPORT_TIME for status in statuses)


def hash_content(value: object) -> ContentHash | None:
    """Hash the data in ``value`` and the source files of the custom code that it references.

    Returns:
        The hash, or None if ``value`` cannot be pickled or references code without a source file.
    """
    pickler = _HashingPickler()
    try:
        pickler.dump(value)
    except Exception:  # Pickling runs the objects' __reduce__ methods, which may raise any error.
        return None
    source_files = frozenset(pickler.source_files)
    return ContentHash(digest_json([pickler.sha256.hexdigest(), sorted(map(digest_file, source_files))]), source_files)


def hash_object(value: object) -> str:
    """Return the content digest of ``value`` or, if it has none, a random token that identifies this very object."""
    if content_hash := hash_content(value):
        return content_hash.digest
    if id(value) in _identity_tokens:
        return _identity_tokens[id(value)]
    token = secrets.token_hex()
    with suppress(TypeError):  # Without a weak reference, the token could outlive the object whose id it has.
        weakref.finalize(value, _identity_tokens.pop, id(value))
        _identity_tokens[id(value)] = token
    return token


def find_runtime_globals(source_files: Collection[Path]) -> dict[str, Any]:
    """Return the module variables that the functions in ``source_files`` read, and that are no literals of the source.

    Such a variable was computed on import, for example from the environment, or was changed by the caller.
    """
    trees = {str(path): ast.parse(path.read_bytes()) for path in source_files if path.suffix == ".py"}
    read_names = sorted({name for tree in trees.values() for name in _iterate_function_names(tree)})
    variables = {}
    for module_name, module in sorted(sys.modules.copy().items()):
        # Unlike getattr, this does not trigger the import of a lazy module.
        namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if namespace.get("__file__") not in trees or namespace.get("__name__") in {"__main__", "__mp_main__"}:
            continue
        literals = _parse_literals(trees[namespace["__file__"]])
        for name in read_names:
            if name in namespace and not name.startswith("__") and _is_runtime_setting(name, namespace, literals):
                variables[f"{module_name}.{name}"] = namespace[name]
    return variables


def find_source_file(module_name: str) -> Path | None:
    """Return the file of an imported module, or None if it has none, like the ``__main__`` of a notebook."""
    file_name = getattr(sys.modules.get(module_name), "__file__", None)
    return Path(file_name) if file_name and Path(file_name).is_file() else None


def get_defined_members(cls: type) -> dict[str, Any]:
    """Return the attributes and methods that the body of ``cls`` defines, without those that the interpreter adds."""
    return {
        name: getattr(member, ORIGINAL_CONSTRUCTOR, member) if name == "__init__" else member
        for name, member in vars(cls).items()
        if name not in {"__annotate_func__", "_abc_impl"}
        and (not name.startswith("__") or isinstance(member, FunctionType | staticmethod | classmethod))
    }


def is_importable(code: type | FunctionType) -> bool:
    """Return whether another process can import ``code`` by its qualified name."""
    return code.__module__ != "__main__" and "<" not in code.__qualname__


class _HashingPickler(pickle.Pickler):
    """A pickler that writes to a SHA-256 hash, and collects the source files of the custom code that it visits."""

    def __init__(self) -> None:
        self.sha256 = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self.sha256.update), protocol=4)
        self.fast = True  # The memo would make the bytes depend on which equal objects are identical.
        self.source_files: set[Path] = set()
        self._visited_code: list[object] = []

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        """Return a substitute for a value whose pickle is not reproducible or omits what the value depends on."""
        match value:
            case str() | int() | float():  # The most common case comes first.
                return None
            case torch.Tensor():
                raw_bytes = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
                return str(value.dtype), tuple(value.shape), hashlib.sha256(raw_bytes.data).hexdigest()
            case set() | frozenset():
                return "set", sorted(value, key=repr)
            case ModuleType():
                self._add_module(value.__name__)
                return "module", value.__name__
            case type() | FunctionType():
                return value.__module__, value.__qualname__, self._visit_code(value)
            case property():
                return value.fget, value.fset
            case staticmethod() | classmethod() | functools._lru_cache_wrapper():
                return (value.__wrapped__,)
        return None

    def _visit_code(self, code: type | FunctionType) -> Any:
        """Record the source files of ``code``, and return the state that those files do not determine."""
        if is_importable(code) and _is_library(code.__module__):
            return None
        if code in self._visited_code:
            return self._visited_code.index(code)
        self._visited_code.append(code)
        self._add_module(code.__module__)
        if isinstance(code, type):
            return code.__bases__, {} if is_importable(code) else get_defined_members(code)
        return None if is_importable(code) else _get_function_state(code)

    def _add_module(self, module_name: str) -> None:
        if _is_library(module_name):
            return
        source_file = find_source_file(module_name)
        if source_file is None:
            raise pickle.PicklingError(f"Module {module_name!r} has no source file.")
        self._add_source_file(source_file, sys.modules[module_name].__package__ or "")

    def _add_source_file(self, source_file: Path, package: str) -> None:
        """Add ``source_file`` and, recursively, the custom modules that it imports."""
        if source_file in self.source_files:
            return
        self.source_files.add(source_file)
        for module_name in _parse_imports(source_file, package):
            imported_file = _find_custom_module(module_name)
            if imported_file:
                is_package = imported_file.stem == "__init__"
                self._add_source_file(imported_file, module_name if is_package else module_name.rpartition(".")[0])


def _get_function_state(function: FunctionType) -> tuple[Any, ...]:
    """Return the location, defaults, closure and script variables of a lambda, a closure or a script's function."""
    code, namespace = function.__code__, function.__globals__
    is_generated_method = code.co_qualname.startswith("__create_fn__")  # From a dataclass.
    if code.co_filename != namespace.get("__file__") and not is_generated_method:
        raise pickle.PicklingError(f"Function {function.__qualname__!r} has no source file.")
    # A script computes its variables at run time, for example from its command line.
    script_names = _iterate_names(code) if namespace.get("__name__") == "__main__" else ()
    return (
        list(code.co_positions()),
        function.__defaults__,
        function.__kwdefaults__,
        [cell.cell_contents for cell in function.__closure__ or ()],
        {name: namespace[name] for name in script_names if name in namespace},
    )


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in ``code`` and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _iterate_function_names(tree: ast.Module) -> Iterator[str]:
    """Yield the variable and attribute names that occur inside the functions of ``tree``."""
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef | ast.Lambda):
            for node in ast.walk(function):
                if isinstance(node, ast.Name | ast.Attribute):
                    yield node.id if isinstance(node, ast.Name) else node.attr


def _parse_literals(tree: ast.Module) -> dict[str, Any]:
    """Return the literals that the top level of ``tree`` assigns, by variable name."""
    literals = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(ValueError, TypeError):
                    literals[name] = ast.literal_eval(value)
    return literals


def _is_runtime_setting(name: str, namespace: dict[str, Any], literals: dict[str, Any]) -> bool:
    """Return whether a module's variable ``name`` is a setting or a function that its source does not determine."""
    value = namespace[name]
    if isinstance(value, FunctionType):
        return not (is_importable(value) or _is_library(value.__module__) or value.__module__ == namespace["__name__"])
    if isinstance(value, list | dict) and not literals.get(name):  # A container that starts empty is a cache or a log.
        return False
    return is_serializable(value, extra_types=()) and (name not in literals or repr(literals[name]) != repr(value))


def _parse_imports(source_file: Path, package: str) -> set[str]:
    """Return the absolute names that ``source_file`` imports, including the imports inside its functions."""
    names: set[str] = set()
    if source_file.suffix != ".py":
        return names
    for node in ast.walk(ast.parse(source_file.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names.update([parent, *(f"{parent}.{alias.name}" for alias in node.names)])
    return names


def _find_custom_module(module_name: str) -> Path | None:
    """Return the file of a module without importing it, or None if it is installed, built in or not a module."""
    root_name, *parts = module_name.split(".")
    if root_name == "affectnet":
        return None
    spec = sys.modules[root_name].__spec__ if root_name in sys.modules else find_spec(root_name)
    if spec is None:
        return None
    candidates = [Path(spec.origin)] if spec.has_location and spec.origin and not parts else []
    for directory in spec.submodule_search_locations or ():
        candidates += [Path(directory, *parts, "__init__.py"), Path(directory, *parts).with_suffix(".py")]
    return next((path for path in candidates if path.is_file() and not _is_installed(str(path))), None)


def _is_library(module_name: str) -> bool:
    """Return whether a module is part of affectnet, the standard library or an installed package."""
    module = sys.modules.get(module_name)
    if module is None or module_name == "__main__":
        return False
    file_name = getattr(module, "__file__", None)
    if file_name is None:  # A built-in module has a spec, unlike a module that was created in memory.
        return module.__spec__ is not None
    return module_name.partition(".")[0] == "affectnet" or _is_installed(file_name)


@functools.cache
def _is_installed(file_name: str) -> bool:
    return any(map(Path(file_name).is_relative_to, _LIBRARY_DIRECTORIES))
