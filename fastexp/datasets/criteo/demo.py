"""Synthetic click logs, whose labels depend on both the dense values and the ids."""

from pathlib import Path

import numpy as np

from fastexp.datasets.criteo.rows import N_DENSE, N_IDS

N_DAYS, ROWS_PER_DAY = 4, 4000
MISSING_SHARE = 0.1


def write_demo(folder: Path) -> None:
    generator = np.random.RandomState(0)  # Its stream is the same in every NumPy version.
    sizes = np.rint(np.geomspace(4, 5000, N_IDS)).astype(int)
    hashes = generator.randint(0, 2**32, (N_IDS, sizes.max()), np.uint32)
    id_effects, dense_effects = generator.normal(0, 0.3, hashes.shape), generator.normal(0, 0.25, N_DENSE)
    for day in range(N_DAYS):
        logs = generator.normal(2, 1, (ROWS_PER_DAY, N_DENSE))
        ranks = (sizes ** generator.random_sample((ROWS_PER_DAY, N_IDS))).astype(int) - 1
        odds = np.exp((logs - 2) @ dense_effects + id_effects[np.arange(N_IDS), ranks].sum(1) - 1)
        clicks = generator.random_sample(ROWS_PER_DAY) < odds / (1 + odds)
        dense, ids = np.exp(logs).astype(int) - 1, hashes[np.arange(N_IDS), ranks]
        fields = np.hstack([dense.astype(str), np.char.mod("%08x", ids)])
        fields[generator.random_sample(fields.shape) < MISSING_SHARE] = ""
        lines = ("\t".join([str(int(click)), *row]) + "\n" for click, row in zip(clicks, fields.tolist(), strict=True))
        (folder / f"day_{day}").write_bytes("".join(lines).encode())
