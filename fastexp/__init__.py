"""Is the fast implementation the same as the reference, how much faster is it, and how much memory does it save?"""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)
__all__ = [
    "Call",
    "InputError",
    "PairResult",
    "check_distribution",
    "check_optimizers",
    "check_pair",
    "check_scaling",
    "load",
    "pair",
    "replay",
    "run",
]
