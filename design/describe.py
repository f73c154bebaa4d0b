"""Short texts for pictures, notebooks and the terminal."""


def counted(n: int, one: str, many: str) -> str:
    return f"{n:,} {one if n == 1 else many}"


def span(files: range) -> str:
    return f"{files[0]}–{files[-1]}" if files[1:] else str(files[0])


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
