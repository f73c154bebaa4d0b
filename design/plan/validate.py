"""The rules of the plan format. Whether a well-formed plan works is for the prover to say."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from math import lcm
from typing import Any, NoReturn

from design import limits
from design.errors import InputError
from design.plan.model import Batch, Message, Plan, Server, Term

_CHECKED = "_well_formed"


def validate(plan: Plan) -> None:
    """Raise InputError, with the place, if the plan is malformed. Free for a loaded plan."""
    if not isinstance(plan, Plan):
        raise InputError(f"expected a Plan, got {type(plan).__name__}")
    if _CHECKED not in vars(plan):
        _check_types(plan)
        validate_typed(plan)


def validate_typed(plan: Plan) -> None:
    """`validate` for a plan whose fields are known to have their declared, immutable types."""
    names = _check_servers(plan.servers)
    _check_functions(plan)
    _check_size(plan)
    _check_batches(plan.batches, names)
    _check_shares(plan.batches)
    _check_addresses(plan.messages, names)
    _check_terms(plan)
    _check_needs(plan)
    vars(plan)[_CHECKED] = True


def _fail(place: str, problem: str) -> NoReturn:
    raise InputError(f"{problem} - at `$.{place}`")


def _check_types(plan: Plan) -> None:
    """What msgspec checks in a file, for a plan that was made in Python."""
    for field, kind in (("servers", Server), ("batches", Batch), ("messages", Message)):
        _check_tuple(getattr(plan, field), kind, field)
    for i, server in enumerate(plan.servers):
        if not isinstance(server.name, str):
            _fail(f"servers[{i}].name", f"Expected a name, got {server.name!r}")
        _check_tuple(server.reduces, int, f"servers[{i}].reduces")
    for i, batch in enumerate(plan.batches):
        if type(batch.share) not in (Fraction, int):
            _fail(f"batches[{i}].share", f"Expected a Fraction, got {batch.share!r}")
        _check_tuple(batch.mappers, str, f"batches[{i}].mappers")
    for i, message in enumerate(plan.messages):
        if not isinstance(message.sender, str):
            _fail(f"messages[{i}].sender", f"Expected a name, got {message.sender!r}")
        _check_tuple(message.receivers, str, f"messages[{i}].receivers")
        _check_tuple(message.terms, Term, f"messages[{i}].terms")
        for j, t in enumerate(message.terms):
            if not type(t.batch) is type(t.function) is type(t.part) is type(t.parts) is int:
                _fail(f"messages[{i}].terms[{j}]", f"Expected integers, got {t!r}")


def _check_tuple(items: Any, kind: type, place: str) -> None:
    if not isinstance(items, tuple):
        _fail(place, f"Expected a tuple, got {type(items).__name__}")
    for i, item in enumerate(items):
        if type(item) is not kind:
            _fail(f"{place}[{i}]", f"Expected {kind.__name__}, got {type(item).__name__}")


def _check_servers(servers: Sequence[Server]) -> set[str]:
    if not 1 <= len(servers) <= limits.MAX_SERVERS:
        _fail("servers", f"A plan has 1 to {limits.MAX_SERVERS:,} servers, not {len(servers):,}")
    names: set[str] = set()
    for i, server in enumerate(servers):
        if not server.name.strip() or not server.name.isprintable():
            _fail(f"servers[{i}].name", f"A name must be printable text, got {server.name!r}")
        if server.name in names:
            _fail(f"servers[{i}].name", f"Two servers are named {server.name!r}")
        if server.role not in ("fast", "slow"):
            _fail(f"servers[{i}].role", f'A role is "fast" or "slow", got {server.role!r:.40}')
        names.add(server.name)
    return names


def _check_functions(plan: Plan) -> None:
    N = plan.functions
    if not 1 <= N <= limits.MAX_FUNCTIONS:
        _fail("servers", f"A plan reduces 1 to {limits.MAX_FUNCTIONS:,} functions, not {N:,}")
    reducer: dict[int, str] = {}
    for i, server in enumerate(plan.servers):
        for j, function in enumerate(server.reduces):
            place = f"servers[{i}].reduces[{j}]"
            if function in reducer:
                _fail(place, f"Function {function} is already reduced by {reducer[function]!r}")
            if not 0 <= function < N:
                _fail(place, f"The {N} functions must be numbered 0 to {N - 1}, got {function}")
            reducer[function] = server.name


def _check_size(plan: Plan) -> None:
    size = limits.Size(
        len(plan.batches),
        len(plan.messages),
        sum(len(message.terms) for message in plan.messages),
        sum(len(batch.mappers) for batch in plan.batches),
    )
    if not size.fits():
        raise InputError(f"The plan has {size}; the limit is {limits.MAX_SIZE}; {limits.SMALLER}")


def _refuse_name(name: str, names: set[str], place: str) -> NoReturn:
    alike = sorted(n for n in names if n.strip().casefold() == name.strip().casefold())
    hint = f" (letter case and spaces count: there is {alike[0]!r})" if alike else ""
    _fail(place, f"No server is named {name!r}{hint}")


def _refuse_names(listed: Sequence[str], names: set[str], place: str) -> None:
    for j, name in enumerate(listed):
        if name not in names:
            _refuse_name(name, names, f"{place}[{j}]")
    _fail(place, f"{Counter(listed).most_common(1)[0][0]!r} is listed twice")


def _check_batches(batches: Sequence[Batch], names: set[str]) -> None:
    for i, batch in enumerate(batches):
        if batch.share.numerator <= 0:
            _fail(f"batches[{i}].share", f"A share must be above 0, got {batch.share}")
        if len(names.intersection(batch.mappers)) != len(batch.mappers):
            _refuse_names(batch.mappers, names, f"batches[{i}].mappers")


def _check_shares(batches: Sequence[Batch]) -> None:
    shares = Counter(batch.share.as_integer_ratio() for batch in batches)
    common, digits = 1, limits.MAX_SHARE_DIGITS
    for _, denominator in shares:
        common = lcm(common, denominator)
        if common >= 10**digits:
            _fail("batches", f"The shares' common denominator has over {digits} digits")
    total = Fraction(sum(n * top * (common // low) for (top, low), n in shares.items()), common)
    if total != 1:
        _fail("batches", f'The shares sum to {total}, not 1 (write a third as "1/3")')


def _check_addresses(messages: Sequence[Message], names: set[str]) -> None:
    for i, message in enumerate(messages):
        if message.sender not in names:
            _refuse_name(message.sender, names, f"messages[{i}].sender")
        if len(names.intersection(message.receivers)) != len(message.receivers):
            _refuse_names(message.receivers, names, f"messages[{i}].receivers")
        if not message.terms:
            _fail(f"messages[{i}].terms", "A message needs at least one term")


def _check_terms(plan: Plan) -> None:
    batches, N, most = len(plan.batches), plan.functions, limits.MAX_PARTS
    any_cut = False
    for i, message in enumerate(plan.messages):
        for t in message.terms:
            if not (0 <= t.batch < batches and 0 <= t.function < N and 0 <= t.part < t.parts):
                _refuse_term(plan, i, t)
            if t.parts != 1:
                any_cut = True
                if t.parts > most:
                    _refuse_term(plan, i, t)
    if any_cut:
        _check_cuts(plan)


def _refuse_term(plan: Plan, i: int, term: Term) -> None:
    place = f"messages[{i}].terms[{plan.messages[i].terms.index(term)}]"
    for field, low, high in (
        ("batch", 0, len(plan.batches) - 1),
        ("function", 0, plan.functions - 1),
        ("parts", 1, limits.MAX_PARTS),
        ("part", 0, term.parts - 1),
    ):
        if not low <= (got := getattr(term, field)) <= high:
            _fail(f"{place}.{field}", f"`{field}` must be from {low} to {high}, got {got}")


def _check_cuts(plan: Plan) -> None:
    cuts: dict[tuple[int, int], int] = {}
    for i, message in enumerate(plan.messages):
        for j, t in enumerate(message.terms):
            if (before := cuts.setdefault((t.batch, t.function), t.parts)) != t.parts:
                _fail(
                    f"messages[{i}].terms[{j}].parts",
                    f"The value of function {t.function} on batch {t.batch} is cut in "
                    f"{t.parts} here and in {before} earlier",
                )


def _check_needs(plan: Plan) -> None:
    """A short plan with no messages can still need more values than any plan may send."""
    needed = len(plan.batches) * plan.functions
    if needed > limits.MAX_SIZE.terms:
        reduces = {server.name: len(server.reduces) for server in plan.servers}
        needed -= sum(reduces[name] for batch in plan.batches for name in batch.mappers)
    if needed > limits.MAX_SIZE.terms:
        raise InputError(
            f"The reducers lack {needed:,} values; the limit is {limits.MAX_SIZE.terms:,} terms; "
            f"{limits.SMALLER}"
        )
