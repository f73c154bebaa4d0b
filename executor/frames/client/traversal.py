"""Walk a query's expressions, rebuild them, and fuse them."""

from collections import defaultdict
from collections.abc import Callable
from typing import cast

from executor.frames import hook
from executor.frames.expressions import CodedOutputs, FusedExprs, Split
from executor.frames.hook import Expr


def walk(query: Expr) -> list[Expr]:
    """Each expression once, after its dependencies. Those that are fused are taken apart."""
    found: dict[str, Expr] = {}
    stack = [(unfused(query), False)]
    while stack:
        expr, are_dependencies_found = stack.pop()
        if are_dependencies_found:
            found.setdefault(expr._name, expr)
        elif expr._name not in found:
            stack.append((expr, True))
            stack += [(unfused(dependency), False) for dependency in expr.dependencies()]
    return list(found.values())


def unfused(expr: Expr) -> Expr:
    """Of several that are fused, the one that gives their result."""
    while isinstance(expr, hook.Fused):
        expr = expr.exprs[0]
    return expr


def dependents(query: Expr) -> dict[str, set[str]]:
    """By an expression's name, the names of those that use it."""
    found = defaultdict(set)
    for expr in walk(query):
        for dependency in expr.dependencies():
            found[unfused(dependency)._name].add(expr._name)
    return found


def rewritten(query: Expr, change: Callable[[Expr, Expr], Expr]) -> Expr:
    """The query with each expression replaced by `change(expr, rebuilt)`.

    `rebuilt` is that expression on the replacements of its dependencies.
    """
    new: dict[str, Expr] = {}
    has_changed = False
    for expr in walk(query):
        operands = list(expr.operands)
        for dependency in expr.dependencies():
            replacement = new[unfused(dependency)._name]
            operands = [replacement if operand is dependency else operand for operand in operands]
        pairs = zip(operands, expr.operands, strict=True)
        is_same = all(one is old or one._name == old._name for one, old in pairs)
        rebuilt = expr if is_same else type(expr)(*operands)
        new[expr._name] = change(expr, rebuilt)
        has_changed = has_changed or new[expr._name]._name != rebuilt._name
    return new[unfused(query)._name] if has_changed else query


def fused(query: Expr, everywhere: bool) -> Expr:
    """The query with its splits and outputs fused with their neighbours, or fused `everywhere`.

    Unfused, a neighbour could be stolen by an idle worker, and its rows would travel twice.

    Dask's own fusion serves only a query with no shuffle of ours. It walks every path through the
    query, and each of our joins doubles their number. It would also compute a broadcast frame anew
    for each partition, though that frame may be random.
    """
    if not any(isinstance(expr, CodedOutputs) for expr in walk(query)):
        return cast(Expr, query.fuse()) if everywhere else query
    groups = _fusion_groups(query)
    all_rebuilt: dict[str, Expr] = {}

    def fuse(expr: Expr, rebuilt: Expr) -> Expr:
        all_rebuilt[expr._name] = rebuilt
        group = [all_rebuilt[member._name] for member in groups.get(expr._name, ())]
        is_ours = any(isinstance(member, Split | CodedOutputs) for member in group)
        if len(group) < 2 or not (is_ours or everywhere):
            return rebuilt
        return FusedExprs.of(group)

    return rewritten(query, fuse)


def _fusion_groups(query: Expr) -> dict[str, list[Expr]]:
    """Expressions that can be one task, by the name of their root, which gives the result.

    An expression joins a group if all its dependents are in it, and have as many partitions.
    """
    dependents_of = dependents(query)
    root_of: dict[str, Expr] = {}
    groups = defaultdict(list)
    for expr in filter(hook.can_fuse, reversed(walk(query))):
        roots = {root_of.get(name) for name in dependents_of[expr._name]}
        root = roots.pop() if len(roots) == 1 else None
        if root is None or root.npartitions != expr.npartitions:
            root = expr
        root_of[expr._name] = root
        groups[root._name].append(expr)
    return groups
