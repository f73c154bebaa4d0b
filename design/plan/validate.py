"""The rules of the plan format. Whether a well-formed plan works is for the prover to say."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from math import lcm
from typing import NoReturn

from design import limits
from design.display import readable
from design.errors import InputError
from design.parse import gist
from design.plan import Batch, Message, Plan, Server, Term, Value

_CHECKED = "_well_formed"


def validate(plan: Plan) -> None:
    """Raise InputError, with the place, if the plan is malformed. Free for a loaded plan."""
    if not isinstance(plan, Plan):
        raise InputError(f"expected a Plan, got {type(plan).__name__}")
    if _CHECKED not in vars(plan):
        _check_types(plan)
        validate_typed(plan)


def validate_typed(plan: Plan, most_parts: int = limits.MAX_PARTS) -> None:
    """`validate` for a plan whose fields are known to have their declared, immutable types."""
    names = _check_servers(plan.servers)
    _check_racks(plan.servers)
    _check_functions(plan)
    _check_size(plan)
    _check_batches(plan.batches, names)
    _check_jobs(plan)
    _check_shares(plan)
    _check_addresses(plan.messages, names)
    _check_terms(plan, most_parts)
    _check_needs(plan)
    vars(plan)[_CHECKED] = True


def fail(place: str, problem: str) -> NoReturn:
    raise InputError(f"{problem} - at `$.{place}`")


def _check_types(plan: Plan) -> None:
    """What msgspec checks in a file, for a plan that was made in Python."""
    for field, kind in (("servers", Server), ("batches", Batch), ("messages", Message)):
        _check_tuple(getattr(plan, field), kind, field)
    for field in ("sums", "forwarding"):
        if not isinstance(flag := getattr(plan, field), bool):
            fail(field, f"Expected True or False, got {flag!r}")
    for i, server in enumerate(plan.servers):
        if not isinstance(server.name, str):
            fail(f"servers[{i}].name", f"Expected a name, got {server.name!r}")
        if not isinstance(server.rack, str | None):
            fail(f"servers[{i}].rack", f"Expected a name, got {server.rack!r}")
        _check_tuple(server.reduces, int, f"servers[{i}].reduces")
    for i, batch in enumerate(plan.batches):
        if type(batch.share) not in (Fraction, int):
            fail(f"batches[{i}].share", f"Expected a Fraction, got {batch.share!r}")
        if type(batch.job) is not int:
            fail(f"batches[{i}].job", f"Expected an integer, got {batch.job!r}")
        _check_tuple(batch.mappers, str, f"batches[{i}].mappers")
    for i, message in enumerate(plan.messages):
        _check_message_types(message, f"messages[{i}]")


def _check_message_types(message: Message, place: str) -> None:
    if not isinstance(message.sender, str):
        fail(f"{place}.sender", f"Expected a name, got {message.sender!r}")
    _check_tuple(message.receivers, str, f"{place}.receivers")
    _check_tuple(message.terms, Term, f"{place}.terms")
    for j, term in enumerate(message.terms):
        numbers = (
            type(term.batch) is type(term.function) is type(term.part) is type(term.parts) is int
        )
        if not numbers or type(term.span) is not int:
            fail(f"{place}.terms[{j}]", f"Expected integers, got {term!r}")
        if term.plus != ():
            _check_tuple(term.plus, int, f"{place}.terms[{j}].plus")


def _check_tuple(items: object, kind: type, place: str) -> None:
    if not isinstance(items, tuple):
        fail(place, f"Expected a tuple, got {type(items).__name__}")
    for i, item in enumerate(items):
        if type(item) is not kind:
            fail(f"{place}[{i}]", f"Expected {kind.__name__}, got {type(item).__name__}")


def _check_servers(servers: Sequence[Server]) -> set[str]:
    if not 1 <= len(servers) <= limits.MAX_SERVERS:
        fail("servers", f"A plan has 1 to {limits.MAX_SERVERS:,} servers, not {len(servers):,}")
    names: set[str] = set()
    for i, server in enumerate(servers):
        if not server.name.strip() or not server.name.isprintable():
            fail(f"servers[{i}].name", f"A name must be printable text, got {server.name!r}")
        if server.name in names:
            fail(f"servers[{i}].name", f"Two servers are named {server.name!r}")
        if server.role not in ("fast", "slow"):
            fail(f"servers[{i}].role", f'A role is "fast" or "slow", got {server.role!r:.40}')
        names.add(server.name)
    return names


def _check_racks(servers: Sequence[Server]) -> None:
    spellings: dict[str, str] = {}
    for i, server in enumerate(servers):
        place = f"servers[{i}].rack"
        if (server.rack is None) != (servers[0].rack is None):
            fail(place, "Give every server a rack, or none")
        if server.rack is None:
            continue
        if not server.rack.strip() or not server.rack.isprintable():
            fail(place, f"A name must be printable text, got {server.rack!r}")
        first = spellings.setdefault(gist(server.rack), server.rack)
        if first != server.rack:
            fail(place, f"The racks {first!r} and {server.rack!r} differ only in case or spaces")


def _check_functions(plan: Plan) -> None:
    N = plan.functions
    if not 1 <= N <= limits.MAX_FUNCTIONS:
        fail("servers", f"A plan reduces 1 to {limits.MAX_FUNCTIONS:,} functions, not {N:,}")
    for i, server in enumerate(plan.servers):
        seen = set()
        for j, function in enumerate(server.reduces):
            place = f"servers[{i}].reduces[{j}]"
            if function in seen:
                fail(place, f"Function {function} is already reduced by {server.name!r}")
            if not 0 <= function < N:
                fail(place, f"The {N} functions must be numbered 0 to {N - 1}, got {function}")
            seen.add(function)


def _check_size(plan: Plan) -> None:
    terms = sum(len(message.terms) for message in plan.messages)
    if plan.sums:
        for message in plan.messages:
            terms += sum(len(term.plus) for term in message.terms)
    mappings = sum(len(batch.mappers) for batch in plan.batches)
    size = limits.Size(len(plan.batches), len(plan.messages), terms, mappings)
    if not size.fits():
        raise InputError(f"The plan has {size}; the limit is {limits.MAX_SIZE}; {limits.SMALLER}")


def _refuse_name(name: str, names: set[str], place: str) -> NoReturn:
    alike = sorted(n for n in names if gist(n) == gist(name))
    hint = f" (letter case and spaces count: there is {alike[0]!r})" if alike else ""
    fail(place, f"No server is named {name!r}{hint}")


def _refuse_names(listed: Sequence[str], names: set[str], place: str) -> NoReturn:
    """Say why a list is not of distinct servers."""
    for j, name in enumerate(listed):
        if name not in names:
            _refuse_name(name, names, f"{place}[{j}]")
    commonest = max(listed, key=Counter(listed).__getitem__)
    fail(place, f"{commonest!r} is listed twice")


def _check_batches(batches: Sequence[Batch], names: set[str]) -> None:
    for i, batch in enumerate(batches):
        if batch.share.numerator <= 0:
            fail(f"batches[{i}].share", f"A share must be above 0, got {batch.share}")
        if len(names.intersection(batch.mappers)) != len(batch.mappers):
            _refuse_names(batch.mappers, names, f"batches[{i}].mappers")


def _check_jobs(plan: Plan) -> None:
    J = plan.jobs
    for i, batch in enumerate(plan.batches):
        if batch.job and not plan.sums:
            fail(f"batches[{i}].job", "Only a plan with `sums` has several jobs")
        if not 0 <= batch.job < J:
            problem = f"The {J} jobs must be numbered 0 to {J - 1}, got {batch.job}"
            fail(f"batches[{i}].job", problem)


def _check_shares(plan: Plan) -> None:
    shares = Counter((batch.job, *batch.share.as_integer_ratio()) for batch in plan.batches)
    lows = {low for _, _, low in shares}
    common = _common_denominator(lows, limits.MAX_SHARE_DIGITS, "batches", "shares")
    totals = [0] * max(plan.jobs, 1)
    for (job, top, low), n in shares.items():
        totals[job] += n * top * (common // low)
    for job, total in enumerate(totals):
        if total != common:
            whose = f"Job {job}'s" if plan.jobs > 1 else "The"
            got = Fraction(total, common)
            fail("batches", f'{whose} shares sum to {got}, not 1 (write a third as "1/3")')


def _common_denominator(denominators: Iterable[int], digits: int, place: str, what: str) -> int:
    common = 1
    most = 10**digits
    for denominator in denominators:
        common = lcm(common, denominator)
        if common >= most:
            fail(place, f"The {what}' common denominator has over {digits} digits")
    return common


def _check_addresses(messages: Sequence[Message], names: set[str]) -> None:
    for i, message in enumerate(messages):
        if message.sender not in names:
            _refuse_name(message.sender, names, f"messages[{i}].sender")
        if len(names.intersection(message.receivers)) != len(message.receivers):
            _refuse_names(message.receivers, names, f"messages[{i}].receivers")
        if not message.terms:
            fail(f"messages[{i}].terms", "A message needs at least one term")


def _check_terms(plan: Plan, most_parts: int) -> None:
    batches = len(plan.batches)
    N = plan.functions
    any_cut = False
    for i, message in enumerate(plan.messages):
        for term in message.terms:
            if not (0 <= term.batch < batches and 0 <= term.function < N):
                _refuse_term(plan, i, term, most_parts)
            if term.parts != 1 or term.part or term.span != 1:
                any_cut = True
                if not 0 <= term.part < term.part + term.span <= term.parts <= most_parts:
                    _refuse_term(plan, i, term, most_parts)
            if term.plus:
                _check_sum(plan, i, term)
    if any_cut:
        _check_cuts(plan)


def _place(plan: Plan, i: int, term: Term) -> str:
    return f"messages[{i}].terms[{plan.messages[i].terms.index(term)}]"


def _refuse_term(plan: Plan, i: int, term: Term, most_parts: int) -> None:
    for field, low, high in (
        ("batch", 0, len(plan.batches) - 1),
        ("function", 0, plan.functions - 1),
        ("parts", 1, most_parts),
        ("part", 0, term.parts - 1),
        ("span", 1, term.parts - term.part),
    ):
        got = getattr(term, field)
        if not low <= got <= high:
            most = high if high < 10**12 else readable(high)
            rule = f"`{field}` must be from {low} to {most}"
            fail(f"{_place(plan, i, term)}.{field}", f"{rule}, got {got}")


def _check_sum(plan: Plan, i: int, term: Term) -> None:
    job = plan.batches[term.batch].job
    last = len(plan.batches) - 1
    for before, batch in pairwise(term.batches):
        if not plan.sums:
            problem = "Only a plan with `sums` has terms that are sums"
        elif batch <= before:
            problem = f"A sum lists each batch once, in rising order, got {batch} after {before}"
        elif batch > last:
            problem = f"A batch must be from 0 to {last}, got {batch}"
        elif plan.batches[batch].job != job:
            problem = f"Batches {term.batch} and {batch} are of different jobs, and have no sum"
        else:
            continue
        fail(_place(plan, i, term), problem)


def _check_cuts(plan: Plan) -> None:
    """A value is cut the same way wherever it appears."""
    first: dict[tuple[int, int, tuple[int, ...]], int] = {}
    uneven = False
    for i, message in enumerate(plan.messages):
        for term in message.terms:
            before = first.setdefault((term.batch, term.function, term.plus), term.parts)
            if before != term.parts:
                problem = f"{_value_of(term)} is cut in {term.parts} here and in {before} earlier"
                fail(f"{_place(plan, i, term)}.parts", problem)
            if term.span != 1 or term.parts > limits.MAX_VERSION_1_PARTS:
                uneven = True
    if uneven:
        _check_pieces(plan)


def _check_pieces(plan: Plan) -> None:
    """A piece is one unknown to the prover, so two pieces must be the same or share nothing."""
    values: dict[Value, dict[Term, int]] = defaultdict(dict)
    for i, message in enumerate(plan.messages):
        for term in message.terms:
            values[term.value].setdefault(term, i)
    for pieces in values.values():
        for a, b in pairwise(sorted(pieces)):
            if b.part < a.part + a.span:
                problem = f"The pieces {a} and {b} overlap"
                fail(_place(plan, pieces[b], b), f"{problem}; cut them where either ends")
    denominators = set()
    for term, *_ in values.values():
        if term.parts > limits.MAX_VERSION_1_PARTS:
            size = 1 if plan.sums else plan.batches[term.batch].share
            denominators.add(Fraction(size, term.parts).denominator)
    _common_denominator(denominators, limits.MAX_PIECE_DIGITS, "messages", "pieces")


def _value_of(term: Term) -> str:
    batches = " + ".join(map(str, term.batches))
    return f"The value of function {term.function} on batch {batches}"


def _check_needs(plan: Plan) -> None:
    """A short plan with no messages can still need more values than any plan may send."""
    reduces = {server.name: len(server.reduces) for server in plan.servers}
    needed = len(plan.batches) * sum(reduces.values())
    if needed > limits.MAX_SIZE.terms:
        for batch in plan.batches:
            needed -= sum(reduces[name] for name in batch.mappers)
    if needed > limits.MAX_SIZE.terms:
        raise InputError(
            f"The reducers lack {needed:,} values; the limit is {limits.MAX_SIZE.terms:,} terms; "
            f"{limits.SMALLER}"
        )
