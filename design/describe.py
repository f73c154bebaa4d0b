"""Short words for a plan and its parts, for pictures, notebooks and the terminal."""

from design.plan import Plan, Term


def summary(plan: Plan) -> str:
    """The loads, beside the counts that decide whether a plan scales."""
    return (
        f"K = {len(plan.servers):,}, r = {plan.computation_load}, L = {plan.load} "
        f"(uncoded {plan.uncoded_load}), {counted(len(plan.batches), 'batch', 'batches')}, "
        f"{counted(len(plan.messages), 'message', 'messages')}"
    )


def counted(n: int, one: str, many: str) -> str:
    return f"{n:,} {one if n == 1 else many}"


def term(t: Term) -> str:
    """v(batch, function), and which part of it."""
    return f"v({t.batch}, {t.function})" + (f"[{t.part} of {t.parts}]" if t.parts > 1 else "")


def span(files: range) -> str:
    return f"{files[0]}–{files[-1]}" if files[1:] else str(files[0])


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
