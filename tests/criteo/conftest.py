from itertools import count

import pytest

from fastexp.datasets import CriteoDataset


@pytest.fixture(params=["reference", "optimized"])
def impl(request):
    return request.param


@pytest.fixture
def make(tmp_path, impl):
    """A dataset of a path, of one file's bytes, or of a dict of files."""
    numbers = count()

    def make(source, **options):
        if isinstance(source, bytes | dict):
            folder = tmp_path / f"logs{next(numbers)}"
            folder.mkdir()
            for name, content in ({"day": source} if isinstance(source, bytes) else source).items():
                (folder / name).write_bytes(content)
            source = folder / "day" if isinstance(source, bytes) else folder
        return CriteoDataset(source, **{"impl": impl, "cache_dir": tmp_path / "cache", **options})

    return make
