"""Describes the public interface of whichever Spanwise is on the path, and finds what breaks between two."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import griffe
import torch

import spanwise as sw
from spanwise.cli._main import _parser

ROOTS = ("spanwise", "spanwise.integrations.transformers")


def _function(name, function):
    """Defaults are written as values, so that a constant may be renamed but not changed."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"def {name}{inspect.Signature(parameters)}: ..."


def _class(name, cls):
    lines = [f"class {name}:"]
    # A record's fields are public, in their order. Other classes have builders instead of a public constructor.
    if issubclass(cls, tuple) or dataclasses.is_dataclass(cls):
        lines.append(_function("__init__", cls))
    for member in sorted({*vars(cls), *inspect.get_annotations(cls)}):
        value = getattr(cls, member, None)
        is_operator = re.fullmatch(r"__(r?(and|or)|invert|getitem|len|iter|call)__", member)
        if is_operator or not member.startswith("_"):
            lines.append(_function(member, value) if inspect.isroutine(value) else f"{member}: ...")
    return "\n    ".join(lines)


def _members(module):
    """(module's name, name, value), for a module's `__all__` and for the modules that it lists."""
    for name in sorted(module.__all__):
        value = getattr(module, name)
        yield from _members(value) if inspect.ismodule(value) else [(module.__name__, name, value)]


def _flags(parser):
    """Each flag or positional argument, with the choices that it lists."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _flags(command)
            continue
        for flag in action.option_strings or [action.dest.upper()]:
            yield f"{parser.prog} {flag}"
            yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or ())


def describe():
    """Each module as a stub, in which a name stands where users import it, wherever it is defined."""
    members = [member for root in ROOTS for member in _members(importlib.import_module(root))]
    modules, backends = {}, set()
    for module, name, value in members:
        modules.setdefault(module, []).extend(
            (_class if inspect.isclass(value) else _function)(name, value).split("\n")
        )
        if parameter := inspect.isfunction(value) and inspect.signature(value).parameters.get("backend"):
            backends.update(re.findall(r"'(\w+)'", str(parameter.annotation)))
    ops = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("spanwise::"))
    return {
        "modules": modules,
        "ops": sorted(map(str, ops)),
        "flags": list(_flags(_parser())),
        "back ends": sorted(backends),
        "operations": list(sw.platform.describe("cpu").operations),
    }


def _python_breaks(old, new):
    for name, lines in old.items():
        before, after = (griffe.visit(name, Path(name), "\n".join(stub)) for stub in (lines, new.get(name, [])))
        for breakage in griffe.find_breaking_changes(before, after):
            changed = breakage.old_value or breakage.new_value
            parameter = f"({changed.name})" if isinstance(changed, griffe.Parameter) else ""
            yield f"{breakage.obj.path}{parameter}: {breakage.kind.value}"


def _op_breaks(old, new):
    """An exported program holds an op's arguments by position, so a new one must come last and have a default."""

    def written(arguments):
        return [
            (x.name, str(x.real_type), x.default_value, x.kwarg_only, x.alias_info and x.alias_info.is_write)
            for x in arguments
        ]

    schemas = {schema.name: schema for schema in map(torch._C.parse_schema, new)}
    for before in map(torch._C.parse_schema, old):
        if (after := schemas.get(before.name)) is None:
            yield f"{before.name}: the op was removed"
            continue
        kept, added = after.arguments[: len(before.arguments)], after.arguments[len(before.arguments) :]
        is_same = written(kept) == written(before.arguments) and written(after.returns) == written(before.returns)
        if not (is_same and all(argument.has_default_value() for argument in added)):
            yield f"{before.name}: the schema changed from {before} to {after}"


def breaks(old, new):
    """A line for each thing in `new` that would break a program written for `old`. Both are from `describe`."""
    words = [(kind, word) for kind in ("flags", "back ends", "operations") for word in old[kind]]
    removed = [f"{word}: removed from the {kind}" for kind, word in words if word not in new[kind]]
    return [*_python_breaks(old["modules"], new["modules"]), *_op_breaks(old["ops"], new["ops"]), *removed]
