"""Small changes to a source file, made mechanically. Nothing here writes a file."""

import ast
import itertools
import re
import textwrap
from collections import Counter
from dataclasses import dataclass, field

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

# These nearly always raise TypeError or repeat `string.wrap`, and would only flatter the score.
_LEFT_OUT = {"argument.removal", "string.lower", "string.upper"}
_DELETABLE = cst.Expr, cst.Raise, cst.Del, cst.Return, cst.AugAssign
_TOKEN = re.compile(r"\w+|[-+*/%<>=!|&]+|\s+|.")


@dataclass(frozen=True)
class Mutant:
    path: str
    scope: str
    """The function or class that it changes. At the top of a module, this is empty."""
    change: str
    """The line, as in `if size {> => >=} 0:`, with a number if its scope has several such."""
    lines: range
    """Those of the changed statement. If none of them runs, the mutant has no effect."""
    passage: str = field(repr=False)
    """The whole function or assignment, as changed."""
    source: str = field(repr=False)
    uses: tuple[int, ...] = ()
    """If it changes a constant, the lines that name it."""

    @property
    def name(self):
        """Holds no line number, so an edit elsewhere leaves it as it is."""
        module = self.path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
        return f"{module}.{self.scope}".rstrip(".") + f": {self.change}"


def _delete_statement(node):
    is_bare_text = isinstance(node, cst.Expr) and isinstance(node.value, cst.BaseString)
    if not is_bare_text:
        yield cst.Pass()


def _drop_context(node):
    """Take away a lock, a transaction or a translation of errors."""
    for item in node.items:
        if not item.asname:
            yield node.deep_replace(item.item, cst.parse_expression("memoryview(b'')"))


def _drop_keyword(node):
    for argument in node.args:
        if argument.keyword:
            yield node.with_changes(args=[other for other in node.args if other is not argument])


OPERATORS = [
    *((kind, operator) for kind, name, operator in mutation_operators if name not in _LEFT_OUT),
    (_DELETABLE, _delete_statement),
    (cst.With, _drop_context),
    (cst.Call, _drop_keyword),
]


def mutants_of(path, source):
    """Yield each mutant of a module, in the order of its lines."""
    lines = source.splitlines(keepends=True)
    seen = Counter()
    for scope, node in _passages(ast.parse(source)):
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        before, after = "".join(lines[:start]), "".join(lines[node.end_lineno :])
        old = textwrap.dedent("".join(lines[start : node.end_lineno]))
        uses = _uses(node, lines)
        for new, span in _variants(old):
            change = _describe(old, new)
            seen[scope, change] += 1
            change += f" #{seen[scope, change]}" if seen[scope, change] > 1 else ""
            whole = before + textwrap.indent(new, " " * node.col_offset) + after
            touched = range(start + span.start.line, start + span.end.line + 1)
            yield Mutant(path, scope, change, touched, new, whole, uses)


def _uses(node, lines):
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return ()
    name = re.match(r"\w+", ast.unparse(node))[0]
    return tuple(n for n, line in enumerate(lines, 1) if name in line and n != node.lineno)


def _passages(parent, scope=""):
    """Yield the functions and the other statements of a module, with the scope of each."""
    for node in parent.body:
        if isinstance(node, ast.ClassDef):
            yield from _passages(node, f"{scope}.{node.name}".lstrip("."))
        elif isinstance(node, ast.FunctionDef):
            yield f"{scope}.{node.name}".lstrip("."), node
        elif not ast.unparse(node).startswith(("__all__", "__slots__")):
            yield scope, node


def _variants(text):
    """Yield each changed form of a passage, and the span of the statement that differs."""
    wrapper = MetadataWrapper(cst.parse_module(text))
    module, spans = wrapper.module, wrapper.resolve(PositionProvider)
    known = {text}
    for node, statement in _changeable(module, module):
        for kind, operator in OPERATORS:
            for replacement in operator(node) if isinstance(node, kind) else ():
                new = module.deep_replace(node, replacement).code
                if new not in known:
                    known.add(new)
                    yield new, spans[statement]


def _changeable(node, statement):
    """Walk all but annotations and the wording of errors, giving each node's statement too."""
    if isinstance(node, cst.BaseStatement):
        statement = node
    yield node, statement
    for child in node.children:
        is_wording = isinstance(child, cst.SimpleString) and _is_sentence(child.value)
        if not isinstance(child, cst.Annotation) and not is_wording:
            yield from _changeable(child, statement)


def _is_sentence(literal):
    return re.match(r"""["'][a-z]+;? [a-z]+\b""", literal) is not None


def _describe(old, new):
    old_lines, new_lines = old.splitlines(), new.splitlines()
    was, now = (
        _TOKEN.findall(" ".join(line.strip() for line in lines))
        for lines in _differing(old_lines, new_lines)[1:3]
    )
    head, was, now, tail = map("".join, _differing(was, now))
    tail = tail.partition("  #")[0]
    return f"{head}{{{textwrap.shorten(was, 60, placeholder='...')} => {now.strip()}}}{tail}"


def _differing(old, new):
    """Split two lists into their common head, the middle of each, and their common tail."""
    head = _common_length(old, new)
    tail = _common_length(old[head:][::-1], new[head:][::-1])
    return (
        old[:head],
        old[head : len(old) - tail],
        new[head : len(new) - tail],
        old[len(old) - tail :],
    )


def _common_length(first, second):
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
