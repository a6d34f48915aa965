from itertools import count

import pytest
import yaml

POINTS = {"_target_": "own.Points"}


@pytest.fixture
def own(cli):
    """Trains with an experiment file that has these sections, or by default a small classifier."""
    numbers = count()

    def train(*arguments, items=None, dataset=None, **sections):
        config = {
            "defaults": [{"override /dataset": "torch"}, "_self_"],
            "dataset": {"train": POINTS | (items or {}), "val": POINTS | {"n": 10} | (items or {})} | (dataset or {}),
            "model": {"_target_": "own.Net"},
            "loss": {"_target_": "torch.nn.CrossEntropyLoss"},
            "trainer": {"default_batch_size": 8, "default_epochs": 2, "device": "cpu"},
        } | sections
        file = cli.folder / f"conf/experiment/mine{next(numbers)}.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("# @package _global_\n" + yaml.dump({key: node for key, node in config.items() if node}))
        return cli.train("--config-dir", cli.folder / "conf", f"experiment={file.stem}", *arguments)

    return train
