"""Run a command of unmodified fairseq 0.12.2 on Python 3.11, as in `python examples/run_fairseq.py train ARGUMENTS`.

fairseq and its Hydra use dataclass instances as defaults, which Python 3.11 refuses unless they can be hashed.
"""

import dataclasses
import os
import sys
from importlib import import_module
from typing import Any

make_dataclass = dataclasses.dataclass


def hashable_dataclass(cls: Any = None, /, **options: Any) -> Any:
    if cls is None:
        return lambda decorated: hashable_dataclass(decorated, **options)
    made = make_dataclass(**options)(cls)
    if made.__hash__ is None and made.__module__.startswith(("fairseq.", "hydra.")):
        made.__hash__ = object.__hash__
    return made


# Outside the guard, since processes that fairseq spawns import this file again.
dataclasses.dataclass = hashable_dataclass
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # fairseq's checkpoints hold pickled objects: load only your own.

if __name__ == "__main__":
    # An encoder that has been loaded would call a private function of torch 1.12, which has changed since.
    layer = import_module("fairseq.modules.transformer_layer").TransformerEncoderLayerBase
    layer.load_to_BT = property(lambda self: False, lambda self, value: None)
    import_module(f"fairseq_cli.{sys.argv.pop(1)}").cli_main()
