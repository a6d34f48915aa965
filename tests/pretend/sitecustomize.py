"""On PYTHONPATH, this gives every process that imports torch a pretended GPU. See `make test-pretend`."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder


class AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_pretend(module):
            execute(module)
            import_module("pretend_gpu").install()

        spec.loader.exec_module = execute_and_pretend
        return spec


os.environ["TRITON_INTERPRET"] = "1"
sys.meta_path.insert(sys.meta_path.index(PathFinder), AfterTorch())  # So the card is there before ab's recorder.
