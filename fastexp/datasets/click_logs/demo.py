"""Synthetic click logs, whose labels depend on both the dense values and the ids."""

from pathlib import Path

import numpy as np

from fastexp.datasets.click_logs.settings import N_DENSE, N_IDS

N_DAYS, BLOCK_ROWS = 4, 4000
MISSING_SHARE = 0.1


def write_demo(folder: Path, n_rows: int) -> None:
    # The more rows, the more distinct ids.
    generator = np.random.RandomState(0)  # Its stream is the same in every NumPy version.
    sizes = np.rint(np.geomspace(4, n_rows * 5 // 16, N_IDS)).astype(int)
    hashes = generator.randint(0, 2**32, (N_IDS, sizes.max()), np.uint32)
    id_effects, dense_effects = generator.normal(0, 0.3, hashes.shape), generator.normal(0, 0.25, N_DENSE)

    def block(size: int) -> bytes:
        logs = generator.normal(2, 1, (size, N_DENSE))
        ranks = (sizes ** generator.random_sample((size, N_IDS))).astype(int) - 1
        odds = np.exp((logs - 2) @ dense_effects + id_effects[np.arange(N_IDS), ranks].sum(1) - 1)
        clicks = generator.random_sample(size) < odds / (1 + odds)
        dense, ids = np.exp(logs).astype(int) - 1, hashes[np.arange(N_IDS), ranks]
        digits = np.frombuffer(ids.astype(">u4").tobytes().hex().encode(), "S8").reshape(ids.shape)
        fields = np.hstack([dense.astype(bytes), digits])
        fields[generator.random_sample(fields.shape) < MISSING_SHARE] = b""
        return b"".join(
            b"%d\t%s\n" % (click, b"\t".join(row)) for click, row in zip(clicks, fields.tolist(), strict=True)
        )

    for day in range(N_DAYS):
        n_own = (n_rows + day) // N_DAYS
        with (folder / f"day_{day}").open("wb") as file:
            for start in range(0, n_own, BLOCK_ROWS):
                file.write(block(min(BLOCK_ROWS, n_own - start)))
