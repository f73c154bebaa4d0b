"""How far the search for placement delivery arrays gets in a minute a shape.

python examples/benchmark_search.py [SECONDS]
"""

import argparse
import time

from design.search import best_known, count_messages, counting_bound, search

# (fast servers, rows, stars a column)
SHAPES = [(4, 6, 3), (6, 4, 2), (5, 5, 2), (6, 6, 3), (6, 8, 4), (7, 7, 3), (8, 8, 4)]
SHAPES += [(8, 8, 3), (8, 9, 4), (9, 9, 4), (10, 10, 5)]


def main(seconds: float) -> None:
    print("| Fast, rows, stars | Messages before search | Messages after | Seconds |")
    print("|---|---|---|---|")
    for shape in SHAPES:
        before = f"{counting_bound(*shape)} to {count_messages(best_known(*shape))}"
        start = time.perf_counter()
        found = search(*shape, timeout=seconds)
        took = time.perf_counter() - start
        after = (
            f"{found.messages}, minimal"
            if found.minimal
            else f"{found.at_least} to {found.messages}"
        )
        print(f"| {', '.join(map(str, shape))} | {before} | {after} | {took:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", nargs="?", type=float, default=60, help="for each shape")
    main(parser.parse_args().seconds)
