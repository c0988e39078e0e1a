"""Writes api.md from the signatures and docstrings of the public names: `python docs/write_api.py`."""

import ast
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

Every public name but [torchtitan's `replace_attention`](torchtitan.md); whatever is not here may change.
`python docs/write_api.py` makes this page from the source.
"""


def public_objects(module_name: str) -> Iterator[tuple[str, str, Any]]:
    """(module, name, object): first a module's own names, and then those of the modules that it lists."""
    module = importlib.import_module(module_name)
    members = {name: getattr(module, name) for name in module.__all__}
    yield from ((module_name, name, x) for name, x in members.items() if not inspect.ismodule(x))
    for inner in filter(inspect.ismodule, members.values()):
        yield from public_objects(inner.__name__)


def _prose(docstring: str) -> str:
    """Turns the sections "Args", "Raises" and "Returns" into Markdown."""
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Raises:"):
            entries = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=    \S)", body))
            lead = "Raises " * (title == "Raises:")
            paragraph = "\n".join(f"- {lead}`{names}`: {meaning}" for names, meaning in entries)
        elif title == "Returns:":
            paragraph = f"Returns: {' '.join(body.split())}"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _function(name: str, value: Any) -> str:
    if not isinstance(value, property):
        parameters = inspect.signature(value).parameters.values()
        name += str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))
    return f"**`{name}`**\n\n{_prose(inspect.getdoc(value) or '')}".rstrip()


def _entry(name: str, value: Any) -> str:
    if not inspect.isclass(value):
        return _function(name, value)
    # Only the source has the docstrings of a class's fields.
    node = ast.parse(inspect.getsource(value)).body[0]
    parts = [f"**`class {name}`**", _prose(ast.get_docstring(node) or "")]
    for member, following in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            parts.append(_function(f"{name}.{member.name}", getattr(value, member.name)))
        elif isinstance(member, ast.AnnAssign) and not ast.unparse(member.target).startswith("_"):
            meaning = following.value.value if isinstance(following, ast.Expr) else ""
            field = f"{name}.{ast.unparse(member.target)}: {ast.unparse(member.annotation)}"
            parts.append(f"**`{field}`** {meaning}".rstrip())
    return "\n\n".join(filter(None, parts))


def page() -> str:
    parts, last = [HEAD.rstrip()], None
    for root in ("spanwise", "spanwise.integrations.transformers"):
        for module, name, value in public_objects(root):
            if module != last:
                parts.append(f"## `{module}`")
            parts.append(_entry(name, value))
            last = module
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
