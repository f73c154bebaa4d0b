"""Write a plan's or a theorem's SMT-LIB queries as files, for any solver."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from design.errors import InputError, notice
from design.fileio import replacing
from verify.kernel.prover import Judgement, whole_views
from verify.kernel.theorem import every_lemma

_LONGEST_SEAL = 100
_OUR_NAME = re.compile(r"(receiver|sender|theorem)-\d+-[\w-]*\.smt2")


def plan_queries(proof: Judgement) -> Iterator[tuple[str, str]]:
    """A file name and a query for each server that reduces, and for each that sends."""
    places = {server.name: place for place, server in enumerate(proof.plan.servers)}
    sends = "form every message" if proof.plan.forwarding else "map every term"
    asks = {"receiver": "decode every value that it needs", "sender": f"{sends} that it sends"}
    for name, duty, script in whole_views(proof):
        # A name is the user's text: keep it from ending a comment or leaving the folder.
        label = f"{duty}-{places[name]}-{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:40]}"
        yield label, f"; Does server {json.dumps(name)} {asks[duty]}?\n{script}"


def theorem_queries() -> Iterator[tuple[str, str]]:
    """A file name and a query for each lemma of each theorem."""
    for number, (theorem, lemma) in enumerate(every_lemma()):
        yield f"theorem-{number}-{lemma.name}", theorem.script(lemma)


def write_queries(queries: Iterable[tuple[str, str]], folder: Path) -> None:
    """Replace the queries that an earlier run left in the folder. No other file is touched."""
    try:
        _write(queries, folder)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None


def _write(queries: Iterable[tuple[str, str]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    present = sorted(folder.glob("*.smt2"))
    earlier = [path for path in present if _OUR_NAME.fullmatch(path.name)]
    for path in earlier:
        if not _is_sealed(path):
            raise InputError(
                f"{path} was edited, or not written by --smtlib: move it, or name another folder"
            )
    for path in earlier:
        path.unlink()
    for name, query in queries:
        body = f"{query}(check-sat)\n".encode()
        with replacing(folder / f"{name}.smt2") as file:
            file.writelines((_seal(hashlib.sha256(body).hexdigest()), body))
    if others := sorted(set(present) - set(earlier)):
        notice(
            f"{folder} also has {len(others)} *.smt2 files that are no part of this proof, "
            f"such as {others[0].name}"
        )


def _seal(digest: str) -> bytes:
    """A first line by which a later run knows that a file is ours and unchanged."""
    return f"; coded-shuffle sha256 {digest}\n".encode()


def _is_sealed(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        seal = file.readline(_LONGEST_SEAL)
        return seal == _seal(hashlib.file_digest(file, "sha256").hexdigest())
