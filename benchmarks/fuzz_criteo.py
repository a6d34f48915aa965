"""Mutated click logs through both parsers, which must accept, refuse, count and say the same.

Run it with bounds checks, and a cache that holds no kernel compiled without them:
    NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) python -m benchmarks.fuzz_criteo
"""

import argparse
import random
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from fastexp import InputError
from fastexp.datasets.click_logs import reference
from fastexp.datasets.click_logs.in_numba.parser import parse
from fastexp.datasets.click_logs.settings import (
    FIRST_DENSE,
    FIRST_ID,
    IGNORED,
    LABEL,
    MISSING_DENSE,
    N_FIELDS,
    Leniency,
    RawRows,
    Tally,
)
from fastexp.datasets.click_logs.sources import CRITEO, Source
from fastexp.formats import text
from fastexp.formats.tables import SEPARATORS, Table

ODD_BYTES = b'\t\t\n\r ,;|"-+.0019afAFgG/:@`\x00\x10\x7f\x80\xb0\xe1\xff'
ODD_FIELDS = [
    *b"0 1 2 -0 +1 01 1.0 1,00 1.000 1.0000 1. .0 - -- -. 1e3 0x1f abc 1234567 12345678 123456789".split(),
    *b"2147483647 2147483648 -2147483647 -2147483648 18446744073709551617".split(),
    *b'000000000000000001 0000000000000000001 "" " "1"'.split(),
    *(b"", b" ", b" 1 ", b'" 1"', b"1\r", b"ffffffff", b"FFFFFFFF0"),
]


def make_source(generator: random.Random, path: Path) -> Source:
    standard = list(range(N_FIELDS))
    shuffled = generator.sample([*standard, IGNORED], N_FIELDS + 1)
    roles = generator.choice([standard] * 6 + [standard[1:], [IGNORED, *standard], [*standard, IGNORED], shuffled])
    table = Table(path, "text", tuple(map(str, roles)), generator.choice("\t\t" + SEPARATORS))
    places = tuple(roles.index(role) if role in roles else None for role in standard)
    is_trimmed = table.separator == "\t" and generator.random() < 0.7
    return Source("day", (path,), table, CRITEO, places, is_trimmed=is_trimmed, is_criteos=True)


def make_text(generator: random.Random, source: Source) -> bytes:
    def field(role: int) -> bytes:
        if generator.random() < odd_share:
            return generator.choice(ODD_FIELDS)
        if role != LABEL and generator.random() < 0.2:
            return b""
        if FIRST_DENSE <= role < FIRST_ID:
            return b"%d" % (generator.randrange(10 ** generator.randint(0, 7)) - 1)
        return b"%d" % generator.randrange(2) if role == LABEL else b"%08x" % generator.getrandbits(32)

    odd_share, ending = generator.choice([0, 0, 0.005, 0.05]), generator.choice([b"\n", b"\r\n"])
    delimiter = source.table.separator.encode()
    lines = [delimiter.join(map(field, source.roles)) for _ in range(generator.randint(1, 8))]
    lines = [line.rstrip(delimiter) if generator.random() < 0.1 else line for line in lines]
    content = bytearray(b"".join(line + ending for line in lines))
    for _ in range(generator.choice([0, 1, 1, 2, 8])):
        at = generator.randrange(len(content) + 1)
        new = bytes(generator.choices(generator.choice([ODD_BYTES, range(256)]), k=generator.choice([0, 1, 1, 3])))
        content[at : at + generator.choice([0, 1, 1, 9, 100])] = new
    return bytes(content[: len(content) - generator.choice([0, 0, 0, 1, 4, generator.randrange(200)])])


def outcome(read: Callable[[Tally], Iterable[object]]) -> tuple[object, ...]:
    try:
        return list(read(tally := Tally())), tally
    except InputError as error:
        return (str(error),)


def as_rows(block: RawRows) -> Iterable[reference.Row]:
    columns = block.labels, block.dense, block.ids.T, block.missing_ids
    for label, dense, ids, missing in zip(*(column.tolist() for column in columns), strict=True):
        values = [None if x == MISSING_DENSE else x for x in dense]
        yield reference.Row(label, values, [None if missing >> k & 1 else raw for k, raw in enumerate(ids)])


def check(source: Source, leniency: Leniency, pool: ThreadPoolExecutor) -> tuple[object, ...]:
    def compiled(tally: Tally) -> Iterable[object]:
        return (row for rows in parse(source, leniency, tally, pool, 2) for row in as_rows(rows))

    expected, found = outcome(lambda tally: reference.read_rows(source, leniency, tally)), outcome(compiled)
    assert found == expected, f"{source}\n{leniency}\n{source.path.read_bytes()!r}\n{expected}\n{found}"
    return expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator, counts = random.Random(arguments.seed), Counter[str]()
    with TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        for _ in range(arguments.files):
            source = make_source(generator, Path(folder) / "day")
            source.path.write_bytes(make_text(generator, source))
            text.CHUNK_BYTES = generator.choice([100, 1000, 10_000, 10_000])
            empty_label_is_zero = generator.random() < 0.5
            counts["refused" if len(check(source, Leniency(empty_label_is_zero), pool)) == 1 else "accepted"] += 1
            check(source, Leniency(empty_label_is_zero, skip_bad_rows=True), pool)
            source.path.unlink()
    print(f"{counts['accepted']:,} files accepted, {counts['refused']:,} refused, and no disagreement")


if __name__ == "__main__":
    main()
