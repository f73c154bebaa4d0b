"""Index the words of Python's language reference, which comes with every Python.

    python examples/inverted_index.py

It is also a job file, for any text that has one `title<TAB>text` document a line:

    python -m executor run examples/inverted_index.py documents.tsv --output index
"""

import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import design
import executor


def mapper(line):
    title, _, text = line.partition("\t")
    for word in set(re.findall(r"\w+", text.casefold())):
        yield word, title


def reducer(word, titles):
    return sorted(titles)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        documents = Path(folder, "reference.tsv")
        lines = (f"{title}\t{' '.join(text.split())}\n" for title, text in topics.items())
        documents.write_text("".join(lines), encoding="utf-8")
        job = executor.MapReduce(mapper, reducer)
        report = executor.run(job, documents, plan=design.build(5, 0.6, r_star=2))
    index = dict(report.results)
    print(report)
    print(f"{len(index)} words in {len(topics)} topics")
    for word in ("lambda", "metaclass"):
        print(f"{word}: {', '.join(index[word])}")


if __name__ == "__main__":
    main()
