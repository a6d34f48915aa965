"""Sequence-level distillation (Kim and Rush, 2016): a teacher translates every training source."""

import re
import shutil
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from filelock import Timeout

from fastexp.datasets.parallel import batched
from fastexp.datasets.translation.task import TranslationTask
from fastexp.datasets.translation.vocabulary import Segmentation, join, whole_words
from fastexp.formats.tables import TABLE_ENDING
from fastexp.storage.cache import partial_of
from fastexp.storage.pieces import Made, Pieces
from fastexp.support.errors import InputError
from fastexp.support.files import atomic_write, digest_json
from fastexp.support.terminal import log, progress

LINES_PER_PIECE = 2048


def distil(
    teacher: TranslationTask,
    identity: str,
    sources: Iterable[str],
    segmentation: Segmentation,
    output: Path,
    batch_size: int | None,
) -> None:
    """Write a line for each source, segmented as the sources are.

    Finished pieces wait beside `output`, named by their sources and by `identity`: the teacher's weights and settings.
    """
    if re.search(f"{TABLE_ENDING}$", output.name, re.IGNORECASE):
        raise InputError(f"--output {output} is named like a table, but gets plain lines. End it in .txt.")
    if (expected := teacher.vocabulary.segmentation) not in ("none", segmentation):
        raise InputError(f"The corpus has the segmentation {segmentation}, but the teacher expects {expected}.")
    kept, counts = Pieces(partial_of(output)), Counter[str]()
    try:
        lock = kept.locked(blocking=False)
    except Timeout:
        raise InputError(f"Another job is writing {output}. Wait for it, or stop it first.") from None
    with lock, atomic_write(output) as file, progress("Distilling", None) as advance:
        for block in batched(sources, LINES_PER_PIECE):
            piece = kept.get(
                digest_json([identity, block]), partial(_translate, teacher, block, segmentation, batch_size)
            )
            file.write("".join(f"{line}\n" for line in piece.facts["lines"]).encode())
            counts.update(piece.facts["counts"], lines=len(block), kept=len(block) if piece.earlier_s else 0)
            advance(len(block), "")
    shutil.rmtree(kept.folder)
    teacher.decoder.warn_of(counts)
    _report(counts, output)


def _translate(
    teacher: TranslationTask, block: list[str], segmentation: Segmentation, batch_size: int | None, _: Path
) -> Made:
    vocabulary = teacher.vocabulary
    is_recut = vocabulary.segmentation != segmentation
    sources = vocabulary.encode([join(line, segmentation) for line in block] if is_recut else block)
    outputs, counts = teacher.decoder.translate(teacher.model, sources, batch_size, steady=True)
    lines = [vocabulary.spell(tokens) for tokens in outputs]
    n_empty = sum(bool(source) and not line for source, line in zip(sources, lines, strict=True))
    lines = [whole_words(line, segmentation) for line in lines] if is_recut else lines
    return Made({"lines": lines, "counts": {**counts, "empty": n_empty}})


def _report(counts: Counter[str], output: Path) -> None:
    if counts["empty"]:
        log.warning(f"{counts['empty']:,} translation(s) are empty, so training will skip them.")
    kept = f", {counts['kept']:,} of them from an unfinished attempt" if counts["kept"] else ""
    log.info(f"Wrote {counts['lines']:,} lines{kept}. To train on them, set dataset.distilled_path={output}")
