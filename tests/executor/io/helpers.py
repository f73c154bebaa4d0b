import design
from executor.io.inputs import Files
from executor.io.listing import absolute
from executor.io.readers import file_reader

PLAN = design.build(5, 0.6, r_star=2)
TEXT = "première ligne\n\nsecond  line\n" + "long " * 3000 + "\nlast\n"


def files(*patterns, record_size=None, encoding="utf-8"):
    return Files([*map(absolute, patterns)], file_reader(record_size, encoding))


def blocks(source, rounds=1):
    return [source.read(b, r, rounds).data for b in source.batches for r in range(rounds)]


def read(*patterns, rounds=5, plan=PLAN, encoding="utf-8"):
    """All the text, in input order."""
    return "".join(blocks(files(*patterns, encoding=encoding).cut(plan), rounds))


def make(folder, *names):
    """Files that each hold their own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name + "\n")
