"""Made-up click logs."""

import random

NAMES = ["label", *(f"I{k}" for k in range(1, 14)), *(f"C{k}" for k in range(1, 27))]


def random_rows(n_rows, seed=0, n_ids=12):
    generator = random.Random(seed)

    def maybe(text):
        return text if generator.random() < 0.85 else ""

    return [
        [
            str(generator.randrange(2)),
            *(maybe(str(generator.randrange(10 ** generator.randint(1, 6)) - 2)) for _ in range(13)),
            *(maybe(f"{(generator.randrange(n_ids) + 1 + k) * 2654435761 % 2**32:08x}") for k in range(26)),
        ]
        for _ in range(n_rows)
    ]


def as_text(rows, delimiter="\t", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows).encode()


def with_field(rows, row, column, value):
    return [
        [value if (r, c) == (row, column) else field for c, field in enumerate(fields)] for r, fields in enumerate(rows)
    ]


def arrays(dataset):
    return [dataset.store[name].read() for name in ("labels", "dense", "ids")]
