"""Rewrites the loops of a chat template to use a `LoopCache`, where that cannot change the text.

A loop that could read or change anything outside a chunk's key stays as it is. See `loop_cache`.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from dyn_cli.processing.chat.sandbox import LIST_METHODS

CACHE_VARIABLE = "dyn_private_cache"
_PRIVATE_PREFIX = "dyn_private_"
_LOOP_VARIABLE = "dyn_private_loop"

_CHUNKED_LOOP = """\
{% with dyn_private_items = ITEMS %}\
{% with dyn_private_chunks = dyn_private_cache.split(LOOP_ID, dyn_private_items, INPUTS) %}\
{% if dyn_private_chunks is none %}\
{% for TARGET in dyn_private_items %}{{ BODY }}{% endfor %}\
{% else %}\
{% for dyn_private_chunk in dyn_private_chunks %}\
{% if dyn_private_chunk is string %}{{ dyn_private_chunk }}{% else %}\
{% set dyn_private_text %}\
{% for TARGET, dyn_private_loop in dyn_private_chunk %}{{ CHUNK_BODY }}{% endfor %}\
{% endset %}\
{{ dyn_private_chunks.record(dyn_private_text) }}\
{% endif %}{% endfor %}{% endif %}{% endwith %}{% endwith %}"""

_LOOP_ATTRIBUTES = ("index0", "index", "first", "last", "previtem", "nextitem")
_IMPURE_FILTERS = ("random", "local_list")
_UNSUPPORTED_NODES = (nodes.Block, nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)


class _NotCacheable(Exception):
    """A loop depends on more than a chunk's key can hold."""


def rewrite_loops(template: nodes.Template, template_id: str) -> bool:
    """Rewrite the template's outermost loops in place, and return whether any could be."""
    names = list(_iter_names([template]))
    if _defeats_caching(template) or any(n.name.startswith(_PRIVATE_PREFIX) for n in names):
        return False
    definitions = Counter(n.name for n in names if isinstance(n, nodes.Name) and n.ctx != "load")
    definitions.update(macro.name for macro in template.find_all(nodes.Macro))
    rewriter = _LoopRewriter(template_id, definitions)
    template.body = rewriter.rewrite(template.body, is_conditional=False)
    return rewriter.num_rewritten > 0


def _defeats_caching(template: nodes.Template) -> bool:
    """Return whether equal inputs could give a loop another result, anywhere in the template."""
    identity_tests = (test for test in template.find_all(nodes.Test) if test.name == "sameas")
    return (
        any(map(template.find, _UNSUPPORTED_NODES))
        or any(node.attr in LIST_METHODS for node in template.find_all(nodes.Getattr))
        or any(node.name in _IMPURE_FILTERS for node in template.find_all(nodes.Filter))
        # Unlike `{% set a.b = 1 %}`, a block assignment can also change a dict.
        or any(isinstance(n.target, nodes.NSRef) for n in template.find_all(nodes.AssignBlock))
        # A namespace may get back an object that equals the request's, but is not the same.
        or any(not isinstance(arg, nodes.Const) for test in identity_tests for arg in test.args)
        # `map` and `select` take a filter or a test by its name.
        or any(
            node.value in (*_IMPURE_FILTERS, "sameas") for node in template.find_all(nodes.Const)
        )
    )


class _LoopRewriter:
    """Visits a template's statements in order, so that it knows the macros before each loop."""

    def __init__(self, template_id: str, definitions: Counter[str]) -> None:
        self.num_rewritten = 0
        self._template_id = template_id
        self._definitions = definitions
        self._macros: dict[str, nodes.Macro] = {}
        """The macros whose names can mean nothing else."""

    def rewrite(self, body: list[nodes.Node], *, is_conditional: bool = True) -> list[nodes.Node]:
        rewritten = []
        for node in body:
            match node:
                case nodes.Macro(name=name) if not is_conditional and self._definitions[name] == 1:
                    self._macros[name] = node
                case nodes.If():
                    for branch in (node, *node.elif_):
                        branch.body = self.rewrite(branch.body)
                    node.else_ = self.rewrite(node.else_)
                case nodes.For():
                    with suppress(_NotCacheable):
                        node = self._rewrite_loop(node)
            rewritten.append(node)
        return rewritten

    def _rewrite_loop(self, loop: nodes.For) -> nodes.Node:
        if loop.recursive or loop.test or loop.else_ or not _is_worth_caching(loop):
            raise _NotCacheable
        assert loop.environment
        chunk_body = [_LoopVariableRenamer().visit(_copy(node)) for node in loop.body]
        inputs = sorted(self._collect_inputs(chunk_body, loop.iter))
        pairs = [nodes.Pair(nodes.Const(name), nodes.Name(name, "load")) for name in inputs]
        self.num_rewritten += 1
        filler = _PlaceholderFiller(
            ITEMS=loop.iter,
            LOOP_ID=nodes.Const(f"{self._template_id}/{self.num_rewritten}"),
            INPUTS=nodes.Dict(pairs),
            TARGET=loop.target,
            BODY=loop.body,
            CHUNK_BODY=chunk_body,
        )
        chunked: nodes.Node = filler.visit(loop.environment.parse(_CHUNKED_LOOP).body[0])
        return chunked.set_lineno(loop.lineno).set_environment(loop.environment)

    def _collect_inputs(self, body: list[nodes.Node], items: nodes.Node) -> set[str]:
        """Return every name that the body or its macros use, even those of local variables."""
        list_name = items.name if isinstance(items, nodes.Name) else None
        lookups = (item for node in body for item in node.find_all(nodes.Getitem))
        covered = {id(item.node) for item in lookups if _is_neighbour_lookup(item, list_name)}
        pending = [node.name for node in _iter_names(body) if id(node) not in covered]
        names: set[str] = set()
        while pending:
            name = pending.pop()
            if name in self._macros and name not in names:
                pending += (node.name for node in _iter_names([self._macros[name]]))
            names.add(name)
        if names & {list_name, "messages"}:  # No key that has the whole history would ever hit.
            raise _NotCacheable
        return names - self._macros.keys() - {_LOOP_VARIABLE}


class _LoopVariableRenamer(NodeTransformer):
    """Makes a loop's body read `_LOOP_VARIABLE` in place of Jinja's `loop`."""

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        match node:
            case nodes.Getattr(node=nodes.Name(name="loop") as name) if (
                node.attr in _LOOP_ATTRIBUTES
            ):
                name.name = _LOOP_VARIABLE
                return node
        return self.generic_visit(node)

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        if node.name == "loop":
            raise _NotCacheable
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        """Leave an inner loop's body alone, since `loop` and `break` there are its own."""
        body, node.body = node.body, []
        self.generic_visit(node)
        node.body = body
        return node

    def visit_Break(self, _node: nodes.Node) -> nodes.Node:
        raise _NotCacheable


class _PlaceholderFiller(NodeTransformer):
    """Replaces the names in capitals in `_CHUNKED_LOOP`."""

    def __init__(self, **values: nodes.Node | list[nodes.Node]) -> None:
        self._values = values

    def visit_Name(self, node: nodes.Name) -> object:
        return self._values.get(node.name, node)

    def visit_Output(self, node: nodes.Output) -> object:
        match node.nodes:
            case [nodes.Name(name=name)] if name in self._values:
                return self._values[name]
        return node


def _is_worth_caching(loop: nodes.For) -> bool:
    """Return whether the loop writes values, and does not run backwards from the newest message."""
    outputs = (value for output in loop.find_all(nodes.Output) for value in output.nodes)
    writes_values = any(not isinstance(value, nodes.TemplateData) for value in outputs)
    return writes_values and not any(part.step for part in loop.iter.find_all(nodes.Slice))


def _is_neighbour_lookup(lookup: nodes.Getitem, list_name: str | None) -> bool:
    """Return whether this reads the loop's first item, its current one, or one next to that."""
    if lookup.node != nodes.Name(list_name, "load"):
        return False
    index0, index = (
        nodes.Getattr(nodes.Name(_LOOP_VARIABLE, "load"), name, "load")
        for name in ("index0", "index")
    )
    one = nodes.Const(1)
    around = [nodes.Sub(index0, one), index0, nodes.Add(index0, one), nodes.Sub(index, one), index]
    return lookup.arg in (nodes.Const(0), *around)


def _iter_names(body: Iterable[nodes.Node]) -> Iterator[nodes.Name | nodes.NSRef]:
    for node in body:
        yield from node.find_all(nodes.Name)
        yield from node.find_all(nodes.NSRef)


def _copy(node: nodes.Node) -> nodes.Node:
    return copy.deepcopy(node, {id(node.environment): node.environment})
