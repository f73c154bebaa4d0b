"""A plan: who maps what, who sends which XOR to whom, and who reduces. It is frozen plain data.

Beside it, `validate` has the rules that a plan must keep, and `planfile` its file. `loads` counts
what it sends, and `standing` says how far that is from the least possible.
"""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from html import escape
from itertools import chain
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from design import display, limits, parse
from design.display import counted, html_table
from design.errors import InputError
from design.plan import loads

Value = tuple[int, tuple[int, ...]]
"""What a term is a piece of: a function, and its batch or the batches that it is summed over."""


class _Element(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    pass


class Server(_Element, frozen=True, repr_omit_defaults=True):
    """A server, and the numbers of the functions that it reduces."""

    name: str
    role: Literal["fast", "slow"]
    reduces: tuple[int, ...] = ()
    rack: str | None = None


class Batch(_Element, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A share of one job's input, and the servers that each map all of it."""

    share: Fraction
    mappers: tuple[str, ...]
    job: int = 0


class Term(_Element, frozen=True, order=True, omit_defaults=True, repr_omit_defaults=True):
    """The value of one function on one batch, or a piece of it.

    The value is cut in `parts` equal parts, and the piece is `span` of them, starting at `part`.
    In a plan with sums, the value may be the sum over `batch` and the batches in `plus`.
    """

    batch: int
    function: int
    part: int = 0
    parts: int = 1
    span: int = 1
    plus: tuple[int, ...] = ()

    @property
    def batches(self) -> tuple[int, ...]:
        return (self.batch, *self.plus)

    @property
    def value(self) -> Value:
        return self.function, (self.batch, *self.plus)

    def __str__(self) -> str:
        """Such as v(3, 1), v(3 + 4, 1)[0 of 2] or v(3, 1)[1/4 to 2/3]."""
        value = f"v({' + '.join(map(str, self.batches))}, {self.function})"
        if self.span == self.parts:
            return value
        if self.span == 1:
            return f"{value}[{self.part} of {self.parts}]"
        start = Fraction(self.part, self.parts)
        stop = Fraction(self.part + self.span, self.parts)
        return f"{value}[{start} to {stop}]"

    def finer(self, n: int) -> "Term":
        """The same piece, of the value cut n times finer."""
        return replace(self, part=self.part * n, parts=self.parts * n, span=self.span * n)


class Message(_Element, frozen=True):
    """One multicast: the XOR of its terms, each padded with zeros to the longest."""

    sender: str
    receivers: tuple[str, ...]
    terms: tuple[Term, ...]


class Plan(Struct, frozen=True, dict=True):
    """Any XOR shuffle. Messages are sent in the order listed.

    `scheme` says how it was built, and nothing trusts it. With `sums`, a reducer needs only the
    total of each job's values, and a sum is as large as one value. With `forwarding`, a sender
    may use earlier messages addressed to it; without, it must have mapped all that it sends.
    """

    servers: tuple[Server, ...]
    batches: tuple[Batch, ...]
    messages: tuple[Message, ...]
    scheme: dict[str, Any] | None = None
    sums: bool = False
    forwarding: bool = False

    @cached_property
    def functions(self) -> int:
        """N, the number of reduce functions."""
        return len(set(chain.from_iterable(server.reduces for server in self.servers)))

    @cached_property
    def jobs(self) -> int:
        """J, the number of jobs that run together. Only a plan with sums has more than one."""
        return len({batch.job for batch in self.batches})

    @cached_property
    def reducers(self) -> tuple[tuple[str, ...], ...]:
        """For each function, the servers that reduce it."""
        names: list[list[str]] = [[] for _ in range(self.functions)]
        for server in self.servers:
            for function in server.reduces:
                names[function].append(server.name)
        return tuple(map(tuple, names))

    @cached_property
    def mapped(self) -> dict[str, tuple[int, ...]]:
        """For each server, the batches that it maps."""
        numbers: dict[str, list[int]] = {server.name: [] for server in self.servers}
        for number, batch in enumerate(self.batches):
            for name in batch.mappers:
                numbers[name].append(number)
        return {name: tuple(batches) for name, batches in numbers.items()}

    @cached_property
    def senders(self) -> tuple[str, ...]:
        """The servers that send something."""
        sending = {message.sender for message in self.messages}
        return tuple(server.name for server in self.servers if server.name in sending)

    @property
    def fast(self) -> tuple[str, ...]:
        """The servers whose role is fast."""
        return tuple(server.name for server in self.servers if server.role == "fast")

    @property
    def files(self) -> list[range] | None:
        """The files of each batch, numbered from 0, if `scheme` gives their number, M."""
        try:
            M = parse.whole((self.scheme or {}).get("M"), "M", limits.MAX_FILES)
        except InputError:
            return None
        files = []
        start = 0
        for batch in self.batches:
            count, rest = divmod(batch.share.numerator * M, batch.share.denominator)
            if rest:
                return None
            files.append(range(start, start + count))
            start += count
        return files

    @property
    def summary(self) -> str:
        """The loads, beside the counts that decide whether a plan scales."""
        jobs = f"{counted(self.jobs, 'job', 'jobs')} of sums, " if self.sums else ""
        return (
            f"K = {len(self.servers):,}, r = {self.computation_load}, L = {self.load} "
            f"(uncoded {self.uncoded_load}), {jobs}"
            f"{counted(len(self.batches), 'batch', 'batches')}, "
            f"{counted(len(self.messages), 'message', 'messages')}"
        )

    @cached_property
    def load(self) -> Fraction:
        """L, the size of all messages over the size of all values."""
        return self._share(loads.total(self._sizes))

    @cached_property
    def sent(self) -> dict[str, Fraction]:
        """The part of L that each server sends."""
        return self._by_server([(message.sender,) for message in self.messages])

    @cached_property
    def received(self) -> dict[str, Fraction]:
        """The part of L that is addressed to each server."""
        return self._by_server([message.receivers for message in self.messages])

    @cached_property
    def load_across_racks(self) -> Fraction | None:
        """The part of L that has a receiver outside its sender's rack. None without racks."""
        rack = {server.name: server.rack for server in self.servers}
        if None in rack.values():
            return None
        crossing = []
        for message, size in zip(self.messages, self._sizes, strict=True):
            if any(rack[name] != rack[message.sender] for name in message.receivers):
                crossing.append(size)
        return self._share(loads.total(crossing))

    @property
    def load_inside_racks(self) -> Fraction | None:
        """The rest of L. None without racks."""
        across = self.load_across_racks
        return None if across is None else self.load - across

    @property
    def uncoded_load(self) -> Fraction:
        """L for the same placement when each needed value is multicast alone, once."""
        return self._share(sum(self._lacked.values(), Fraction()))

    @property
    def lower_bound(self) -> Fraction:
        """An L below which no shuffle for this placement can go: the greater of the next two."""
        return max(self.counting_bound, self.receiving_bound)

    @cached_property
    def counting_bound(self) -> Fraction:
        """The bound Σ size·d/(t + d − 1), over values that t servers hold and d reducers lack.

        With sums, only the costliest value of each sum is counted.
        """
        if self.sums:
            return self._share(loads.least_sent_for_sums(self))
        least = Fraction()
        for kind, size in self._lacked.items():
            least += size * loads.least_sent(kind.holders, kind.wanters)
        return self._share(least)

    @cached_property
    def receiving_bound(self) -> Fraction:
        """The bound that a server must receive what it lacks."""
        if self.sums:
            return self._share(Fraction(loads.most_jobs_lacked(self)))
        return self._share(max(len(s.reduces) * (1 - self.stored[s.name]) for s in self.servers))

    @cached_property
    def computation_load(self) -> Fraction:
        """r, how many times the input is stored and mapped."""
        return sum(self.stored.values(), Fraction()) / self.jobs

    @cached_property
    def needed_computation(self) -> Fraction:
        """c ≤ r: the same, if a server computes only values that it reduces, sends or cancels."""
        reduced = sum(len(server.reduces) * self.stored[server.name] for server in self.servers)
        coded = loads.coded(self)
        return self._share(reduced + coded)

    @cached_property
    def stored(self) -> dict[str, Fraction]:
        """For each server, the sum of the shares that it maps, over all jobs."""
        shares = loads.value_sizes(self.batches, sums=False) if self.sums else self._value_sizes
        sums = loads.by_server([batch.mappers for batch in self.batches], shares)
        return {server.name: sums[server.name] for server in self.servers}

    @cached_property
    def _value_sizes(self) -> list[loads.Ratio]:
        return loads.value_sizes(self.batches, self.sums)

    @cached_property
    def _sizes(self) -> list[loads.Ratio]:
        return loads.message_sizes(self.messages, self._value_sizes)

    @cached_property
    def _lacked(self) -> dict[loads.Lacked, Fraction]:
        return loads.lacked(self, self._value_sizes)

    def _share(self, size: Fraction) -> Fraction:
        return size / (self.jobs * self.functions)

    def _by_server(self, parties: Iterable[tuple[str, ...]]) -> dict[str, Fraction]:
        sizes = loads.by_server(parties, self._sizes)
        return {server.name: self._share(sizes[server.name]) for server in self.servers}

    def __hash__(self) -> int:
        return hash((self.servers, self.batches, self.messages))

    def __repr__(self) -> str:
        return (
            f"<Plan: {len(self.servers):,} servers, {len(self.batches):,} batches, "
            f"{len(self.messages):,} messages>"
        )

    def _repr_html_(self) -> str:
        return _plan_html(self)


# A plan as HTML for a notebook: escaped, and of bounded size


_ROWS = 12
_ITEMS = 8


def _plan_html(plan: Plan) -> str:
    servers = plan.servers[:_ROWS]
    batches = plan.batches[:_ROWS]
    messages = plan.messages[:_ROWS]
    files = plan.files or []
    has_jobs = any(batch.job for batch in plan.batches)
    of_servers: dict[str, Sequence[object]] = {
        "server": [_listed([server.name]) for server in servers],
        "role": [server.role for server in servers],
        "rack": [_listed([server.rack]) for server in servers if server.rack],
        "reduces": [_listed(server.reduces) for server in servers],
    }
    of_batches: dict[str, Sequence[object]] = {
        "batch": range(len(batches)),
        "job": [batch.job for batch in batches if has_jobs],
        "share": [batch.share for batch in batches],
        "mappers": [_listed(batch.mappers) for batch in batches],
        "files": [display.span(held) for held in files[:_ROWS]],
    }
    of_messages = {
        "sender": [_listed([message.sender]) for message in messages],
        "receivers": [_listed(message.receivers) for message in messages],
        "XOR of v(batch, function)": [_listed(message.terms, " ⊕ ") for message in messages],
    }
    return (
        f"<div><p><b>Plan</b>: {escape(plan.summary)}</p>"
        '<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:start">'
        f"{_table(of_servers, len(plan.servers))}{_table(of_batches, len(plan.batches))}"
        f"{_table(of_messages, len(plan.messages))}</div></div>"
    )


def _listed(items: Sequence[object], between: str = ", ") -> str:
    shown = [display.shortened(str(item), 40) for item in items[:_ITEMS]]
    if len(items) > _ITEMS:
        shown.append("…")
    return between.join(shown)


def _table(columns: Mapping[str, Sequence[object]], total: int) -> str:
    filled = {name: cells for name, cells in columns.items() if cells}
    return html_table(list(filled), list(zip(*filled.values(), strict=True)), total)
