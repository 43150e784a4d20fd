"""Imports and instantiates a Python filter's class, inside the filter's process."""

import annotationlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from typing import Any
lazy from importlib.metadata import entry_points

from gridgate.model.text import format_suggestion
from gridgate.policy.api import Filter
from gridgate.policy.messages import METHODS, LoadFilter

# The similarity at which a public attribute counts as a misspelt filter method.
_MIN_SIMILARITY = 0.9
_MIN_SIMILARITY_WITH_METHOD_PREFIX = 0.8


class FilterNotFoundError(Exception):
    """The module, class or entry point that the `python` setting names does not exist."""


class _SnapshotImporter(importlib.machinery.SourceFileLoader):
    """Imports modules from `Policy.sources`, so that an edit on disk has no effect until the next reload."""

    def __init__(self, directory: str, sources: dict[str, bytes]) -> None:
        self._directory = directory
        self._sources_by_path = {f"{directory}/{path}": source for path, source in sources.items()}

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        stem = f"{self._directory}/{name.replace('.', '/')}"
        for path, search_locations in ((f"{stem}/__init__.py", [stem]), (f"{stem}.py", None)):
            if path in self._sources_by_path and name not in sys.stdlib_module_names:
                return importlib.util.spec_from_file_location(
                    name,
                    path,
                    loader=self,  # type: ignore[arg-type]  # typeshed requires load_module, which 3.15 has removed.
                    submodule_search_locations=search_locations,
                )
        return None

    def exec_module(self, module: Any) -> None:
        exec(compile(self._sources_by_path[module.__file__], module.__file__, "exec"), module.__dict__)


def _load_entry_point(name: str) -> Any:
    installed = entry_points(group="gridgate.filters")
    if name not in installed.names:
        raise FilterNotFoundError(
            f"no installed filter is named {name!r}. Write module:Class for your own."
            + format_suggestion(name, installed.names)
        )
    return installed[name].load()


def _import_class(target: str) -> Any:
    """Return the class that `target` names, either as `module:Class` or as an entry point."""
    module_name, separator, class_name = target.partition(":")
    if not separator:
        return _load_entry_point(target)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module exists, but one of its own imports failed.
        raise FilterNotFoundError(f"there is no module {module_name} in the filters directory, or installed") from None
    filter_class = getattr(module, class_name, None)
    if filter_class is None:
        raise FilterNotFoundError(f"module {module_name} has no {class_name}")
    return filter_class


def list_implemented_methods(filter_class: type) -> list[str]:
    """Return the members of METHODS that `filter_class` defines, other than the defaults of `Filter`."""
    return [name for name in METHODS if getattr(filter_class, name, None) not in (None, getattr(Filter, name))]


def _check_method_names(filter_class: type) -> None:
    """Raise TypeError for a misspelt filter method, which would never be called and so would let every job pass."""
    implemented = list_implemented_methods(filter_class)
    # `release` is exempt, because legitimate attribute names such as `released` resemble it.
    unimplemented = [name for name in METHODS if name != "release" and name not in implemented]
    for name in set(dir(filter_class)) - set(dir(Filter)):
        if name.startswith("_"):
            continue
        similarity = _MIN_SIMILARITY_WITH_METHOD_PREFIX if name.startswith(("filter", "revert")) else _MIN_SIMILARITY
        if suggestion := format_suggestion(name, unimplemented, similarity):
            raise TypeError(f"its method {name} would never be called.{suggestion}")


def _create_instance(filter_class: Any, options: dict[str, Any]) -> Any:
    """Pass `options` to the constructor or, if the class defines none, set them as attributes."""
    if filter_class.__init__ is object.__init__:
        instance = filter_class()
        vars(instance).update(options)
        return instance
    # Annotations stay unevaluated: they may use names that are imported only under TYPE_CHECKING.
    parameters = inspect.signature(filter_class, annotation_format=annotationlib.Format.STRING).parameters
    accepts_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    for option in options:
        if option not in parameters and not accepts_any_keyword:
            raise TypeError(f"it has no option {option!r}.{format_suggestion(option, parameters)}")
    return filter_class(**options)


def load_filter(message: LoadFilter) -> Any:
    """Return an instance of the filter that `message` describes, after calling its `load` method."""
    sys.meta_path.insert(0, _SnapshotImporter(message.filter_directory, message.sources))
    sys.path.append(message.filter_directory)
    filter_class = _import_class(message.target)
    _check_method_names(filter_class)
    instance = _create_instance(filter_class, message.options)
    if hasattr(instance, "load"):
        instance.load()
    return instance
