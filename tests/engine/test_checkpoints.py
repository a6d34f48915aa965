import numpy as np
import pytest
import torch

from fastexp import InputError
from fastexp.engine import checkpoints


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def test_a_flipped_bit_never_loads_other_weights(tmp_path):
    """The file is mostly headers, where a flip may be harmless, but may also make torch skip a record."""
    weights = {name: torch.randn(8, generator=torch.Generator().manual_seed(k)) for k, name in enumerate("ab")}
    checkpoints.save(path := tmp_path / "last.pt", {"step": 7, "weights": weights})
    n_refused = 0
    for bit in np.random.default_rng(0).choice(8 * path.stat().st_size, 1500, replace=False):
        flip(path, bit)
        try:
            loaded = checkpoints.load(path)
        except InputError as error:
            n_refused += str(path) in str(error)
        else:
            assert loaded["step"] == 7
            torch.testing.assert_close(loaded["weights"], weights, rtol=0, atol=0)
        flip(path, bit)
    assert n_refused > 500


def damage_weights(file):
    readout = checkpoints.load(file)["weights"]["model.readout"].numpy().tobytes()
    flip(file, 8 * file.read_bytes().index(readout))


def test_resume_names_the_whole_checkpoint_that_is_left(cli):
    run = cli.toy("trainer.max_steps=3").succeeded()
    last, best = (run.folder / "checkpoints" / name for name in ("last.pt", "best.pt"))
    damage_weights(last)
    resume = ("train", f"resume={run.folder}", "trainer.max_steps=6")
    cli.run(*resume).refused(f"{last} is damaged", "best.pt, of step 3", f"init_from={best}")
    cli.toy(f"init_from={best}").succeeded()

    damage_weights(best)
    cli.toy(f"init_from={run.folder}").refused(f"{best} is damaged")
    cli.run(*resume).refused("No other checkpoint is whole")
    last.unlink()
    cli.run(*resume).succeeded()
    assert run.result()["steps"] == 6


@pytest.mark.parametrize("size", [0, 100, -100])
def test_a_checkpoint_that_is_cut_short(tmp_path, size):
    checkpoints.save(path := tmp_path / "last.pt", {"weights": torch.ones(100)})
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match=r"last\.pt is damaged"):
        checkpoints.load(path)
