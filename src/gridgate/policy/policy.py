"""The site's policy (filters, templates and access rules), and how it is loaded from the home directory."""

import hashlib
import os
from functools import cached_property
from importlib import resources
from pathlib import Path

import msgspec
from msgspec import Struct

from gridgate.errors import InvalidInput
from gridgate.formats.template_xml import read_template
from gridgate.model.job import DEFAULT_TEMPLATE
from gridgate.model.template import Template, inherit_defaults
from gridgate.model.text import format_suggestion, quote_value
from gridgate.settings import AccessSettings, ChainSettings, FilterSettings, Settings

_BUILT_IN_FILTERS = ("licenses", "usage", "window", "require")
_DEFAULT_TEMPLATE_KEY = DEFAULT_TEMPLATE.lower()


class Policy(Struct, dict=True):
    """The JSON of this struct is a stored format: it is saved as run/policy.json, and Redis holds its digest."""

    chains: ChainSettings
    filters: dict[str, FilterSettings]
    access: AccessSettings
    templates: dict[str, Template]
    """Templates by lower-case name, including the items that they inherit."""
    sources: dict[str, bytes]
    """A snapshot of the Python files in the filters directory, by relative path. Filter processes import these."""
    programs: dict[str, str]
    """SHA-256 digests of the executables in the filters directory that program filters name."""

    @cached_property
    def digest(self) -> str:
        # The JSON round trip normalizes values such as 15 and 15.0, so a saved copy has the digest of its original.
        normalized = msgspec.json.decode(msgspec.json.encode(self), type=Policy)
        return hashlib.sha256(msgspec.json.encode(normalized, order="sorted")).hexdigest()

    def get_template(self, name: str) -> Template | None:
        return self.templates.get(name.lower())

    def get_submission_chain(self, template_name: str) -> list[str]:
        """Return the names of the template's submission filters and then the cluster's, without duplicates."""
        template = self.get_template(template_name)
        template_filters = template.submission_filters if template else ()
        return list(dict.fromkeys([*template_filters, *self.chains.submission]))

    def get_activation_chain(self, template_name: str) -> list[str]:
        """Return the names of the template's activation filters and then the cluster's, without duplicates.

        The default template replaces one that has been removed since the job was submitted.
        """
        template = self.get_template(template_name) or self.templates[_DEFAULT_TEMPLATE_KEY]
        return list(dict.fromkeys([*template.activation_filters, *self.chains.activation]))


def find_template_files(home: Path) -> dict[str, tuple[Path, Template]]:
    """Return the path and content of each template file in `home`, by lower-case template name."""
    files: dict[str, tuple[Path, Template]] = {}
    for path in sorted((home / "templates").glob("[!.]*.[xX][mM][lL]")):
        template = read_template(path)
        key = template.name.lower()
        if key in files:
            raise InvalidInput(f"{files[key][0]} and {path} both define the template {template.name}. Remove one.")
        files[key] = path, template
    return files


def _load_templates(home: Path) -> dict[str, Template]:
    packaged_default = read_template((resources.files("gridgate.config") / "Default.xml").read_bytes())
    site_templates = {key: template for key, (_, template) in find_template_files(home).items()}
    default = inherit_defaults(site_templates.pop(_DEFAULT_TEMPLATE_KEY, packaged_default), packaged_default)
    others = {key: inherit_defaults(template, default) for key, template in site_templates.items()}
    return {_DEFAULT_TEMPLATE_KEY: default} | others


def _resolve_filters(settings: Settings, templates: dict[str, Template]) -> dict[str, FilterSettings]:
    """Return the configured filters, plus the built-in filters that a chain names without configuring them."""
    chains = {"filters.submission": settings.filters.submission, "filters.activation": settings.filters.activation}
    for template in templates.values():
        chains[f"Template {template.name}"] = template.submission_filters + template.activation_filters
    filters = dict(settings.filter)
    for source, chain in chains.items():
        for name in chain:
            if name not in filters and name not in _BUILT_IN_FILTERS:
                raise InvalidInput(
                    f"{source} names the filter {quote_value(name)}, but gridgate.toml has no [filter.{name}]."
                    + format_suggestion(name, [*filters, *_BUILT_IN_FILTERS])
                )
            filters.setdefault(name, FilterSettings(python=name))
    return filters


def _read_sources(directory: Path) -> dict[str, bytes]:
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("[!.]*.py") if path.is_file()
    }


def _hash_programs(directory: Path, filters: dict[str, FilterSettings]) -> dict[str, str]:
    """Return the digest of each executable in `directory` that appears in a command line of `filters`."""
    arguments = {
        argument
        for settings in filters.values()
        for argument in (*settings.program, *settings.revert, *settings.release)
    }
    return {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.glob("*")
        if path.name in arguments and os.access(path, os.X_OK) and path.is_file()
    }


def load_policy(settings: Settings) -> Policy:
    """Return the policy that `settings` and the files in its home directory define, or raise InvalidInput."""
    templates = _load_templates(settings.home)
    filters = _resolve_filters(settings, templates)
    for name in settings.access.templates:
        if name.lower() not in templates:
            raise InvalidInput(
                f"access.templates names {quote_value(name)}, which is not a template."
                + format_suggestion(name, templates)
            )
    filter_directory = settings.home / "filters"
    try:
        sources = _read_sources(filter_directory)
        programs = _hash_programs(filter_directory, filters)
    except OSError as error:
        raise InvalidInput(f"Cannot read {error.filename}: {error.strerror}.") from None
    return Policy(settings.filters, filters, settings.access, templates, sources, programs)
