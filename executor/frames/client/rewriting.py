"""Walk a query's steps, rebuild them, and fuse them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import cast

from executor.frames import hook
from executor.frames.expressions import CodedOutputs, FusedSteps, Split
from executor.frames.hook import Expr


def steps(query: Expr) -> list[Expr]:
    """Each step once, after its sources. Those that Dask has fused are taken apart."""
    found: dict[str, Expr] = {}
    stack = [(unfused(query), False)]
    while stack:
        step, has_sources = stack.pop()
        if has_sources:
            found.setdefault(step._name, step)
        elif step._name not in found:
            stack.append((step, True))
            stack += [(source, False) for source in sources(step)]
    return list(found.values())


def unfused(step: Expr) -> Expr:
    while isinstance(step, hook.Fused):
        step = step.exprs[0]
    return step


def sources(step: Expr) -> Iterator[Expr]:
    return map(unfused, step.dependencies())


def users(query: Expr) -> dict[str, set[str]]:
    """By a step's name, the names of the steps that use it."""
    found = defaultdict(set)
    for step in steps(query):
        for source in sources(step):
            found[source._name].add(step._name)
    return found


def rewritten(query: Expr, change: Callable[[Expr, Expr], Expr]) -> Expr:
    """change(step, same step on its changed sources) gives each step's replacement."""
    new: dict[str, Expr] = {}
    has_changed = False
    for step in steps(query):
        operands = list(step.operands)
        for source in step.dependencies():
            replacement = new[unfused(source)._name]
            operands = [replacement if operand is source else operand for operand in operands]
        pairs = zip(operands, step.operands, strict=True)
        is_same = all(one._name == old._name for one, old in pairs if hook.is_step(old))
        rebuilt = step if is_same else type(step)(*operands)
        new[step._name] = change(step, rebuilt)
        has_changed = has_changed or new[step._name]._name != rebuilt._name
    return new[unfused(query)._name] if has_changed else query


def fused(query: Expr, everywhere: bool) -> Expr:
    """The query with each split and each output in one task with its neighbours.

    Unfused, those could be taken by idle workers, and the rows would travel twice. With
    `everywhere`, all other steps are fused too. Dask's own fusion will not do beside our shuffles.
    It follows every path, whose number each join doubles. And it would compute a small table again
    for each partition, though that may be random.
    """
    if not any(isinstance(step, CodedOutputs) for step in steps(query)):
        return cast(Expr, query.fuse()) if everywhere else query
    used_by = users(query)
    last_of: dict[str, Expr] = {}  # for each step that can be fused, the last step of its task
    members = defaultdict(list)
    for step in filter(hook.can_fuse, reversed(steps(query))):
        users_tasks = {last_of.get(user) for user in used_by[step._name]}
        last = users_tasks.pop() if len(users_tasks) == 1 else None
        if last is None or last.npartitions != step.npartitions:
            last = step
        last_of[step._name] = last
        members[last._name].append(step)
    rebuilt: dict[str, Expr] = {}

    def fuse(step: Expr, on_new_sources: Expr) -> Expr:
        rebuilt[step._name] = on_new_sources
        group = [rebuilt[member._name] for member in members.get(step._name, ())]
        is_ours = any(isinstance(member, Split | CodedOutputs) for member in group)
        if len(group) < 2 or not (is_ours or everywhere):
            return on_new_sources
        return FusedSteps.of(group)

    return rewritten(query, fuse)
