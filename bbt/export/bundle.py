"""Copies the code that some classes need out of bbt's own source, so that none is written twice."""

import ast
import inspect
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cache
from importlib import import_module

_OWN = ("bbt", "bbt_backends")
_Definition = ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign


@dataclass(frozen=True)
class _Module:
    lines: list[str]
    defined: dict[str, _Definition]
    imported: dict[str, tuple[str, str]]  # by name: its module, and the statement that imports it


def bundle(*roots: type, called: str, needless: Set[str]) -> tuple[str, str]:
    """The imports and the definitions that the method `called` needs.

    `needless` names methods and classes that the code refers to, but will never reach.
    """
    used: set[str] = set()
    gatherer = _Gatherer({called}, needless)
    while gatherer.attributes != used:
        used, gatherer = set(gatherer.attributes), _Gatherer(set(gatherer.attributes), needless)
        for root in roots:
            gatherer.add(root.__module__, root.__name__)
    return "\n".join(
        sorted(gatherer.imports, key=lambda line: (line[0] == "f", line))
    ), "\n\n\n".join(gatherer.code)


class _Gatherer:
    """A definition comes after all that it names."""

    def __init__(self, attributes: set[str], needless: Set[str]) -> None:
        self.attributes, self._kept, self._needless = attributes, attributes - needless, needless
        self.imports: set[str] = set()
        self.code: list[str] = []
        self._owners: dict[str, str] = {}
        self._seen: set[ast.AST] = set()

    def add(self, module_name: str, name: str) -> None:
        module = _parsed(module_name)
        if name in module.imported:
            source, statement = module.imported[name]
            if source.partition(".")[0] in _OWN:
                self.add(source, name)
            else:
                self.imports.add(statement)
        elif node := module.defined.get(name):
            owner = self._owners.setdefault(name, module_name)
            assert owner == module_name, f"{owner} and {module_name} both define {name}"
            if node not in self._seen:
                self._seen.add(node)
                if isinstance(node, ast.ClassDef) and name in self._needless:
                    self.code.append(f'class {name}:\n    """This prompt has no use for it."""')
                else:
                    self._define(module_name, node)

    def _define(self, module_name: str, node: _Definition) -> None:
        lines, dropped = _parsed(module_name).lines, [*self._unused(node)]
        for inner in _walk(node, dropped):
            if isinstance(inner, ast.Attribute):
                self.attributes.add(inner.attr)
            elif isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Load):
                self.add(module_name, inner.id)
        gone = {n for method in dropped for n in _span(method, lines)}
        gone |= {n - 1 for n in gone if not lines[n - 1]}
        self.code.append("\n".join(lines[n] for n in _span(node, lines) if n not in gone))

    def _unused(self, node: ast.AST) -> Iterator[ast.FunctionDef]:
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.FunctionDef) and not (
                member.name in self._kept or member.name.startswith("__")
            ):
                yield member


def _walk(node: ast.AST, skipped: list[ast.FunctionDef]) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if child not in skipped:
            yield from _walk(child, skipped)


def _span(node: _Definition, lines: list[str]) -> range:
    """Its lines, with its decorators and the comments above it."""
    start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
    while lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return range(start, node.end_lineno or node.lineno)


@cache
def _parsed(name: str) -> _Module:
    source = inspect.getsource(import_module(name))
    module = _Module(source.split("\n"), {}, {})
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                statement = ast.unparse(ast.ImportFrom(node.module, [alias], 0))
                module.imported[alias.asname or alias.name] = node.module or "", statement
        elif isinstance(node, ast.Import):
            (alias,) = node.names
            module.imported[alias.asname or alias.name.partition(".")[0]] = (
                alias.name,
                ast.unparse(node),
            )
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            module.defined[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (n for n in ast.walk(node) if isinstance(n, ast.Name))
            module.defined.update((n.id, node) for n in stored if isinstance(n.ctx, ast.Store))
    return module
