"""Finding each split's files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fastexp.datasets.files import describe_unused, entries
from fastexp.datasets.splits import SPLITS, split_mentioned, split_named
from fastexp.datasets.translation.texts import Binary, Fields, Lines, Part, SentenceColumns, Taught, Text, open_columns
from fastexp.formats.tables import TABLE_ENDING, refuse_other_formats
from fastexp.formats.text import COMPRESSED
from fastexp.support.errors import InputError, listing

SHARD = r"(-\d+-of-(?P<shards>\d+)(-\w+)?)?"


@dataclass
class Corpus:
    texts: dict[str, Text]
    """By split. With "distilled", "train" is used only for the vocabulary and any held-out validation pairs."""
    notes: list[str] = field(default_factory=list)


def find_corpus(path: Path, fields: Fields, distilled: Path | None, others: Sequence[Path] = ()) -> Corpus:
    # `others` are files that the dataset uses besides.
    corpus, used = Corpus({}), [distilled or path, *others]
    parts = _parts_at(path, fields, "dataset.path", corpus.notes, used)
    corpus.texts = {split: Text(tuple(parts[split])) for split in SPLITS if parts[split]}
    if distilled:
        corpus.texts["distilled"] = _find_distilled(distilled, fields, corpus.texts.get("train"))
    elif "train" not in corpus.texts:
        raise _no_training_files(path, fields)
    used += [file for text in corpus.texts.values() for file in text.files]
    for folder in dict.fromkeys([path, distilled or path]):
        corpus.notes += describe_unused(folder, used)
    return corpus


def _find_distilled(path: Path, fields: Fields, real: Text | None) -> Text:
    if not path.exists():
        raise InputError(f"dataset.distilled_path does not exist: {path}")
    outputs = [path] if path.is_file() and not re.search(f"{TABLE_ENDING}$", path.name, re.IGNORECASE) else []
    if path.is_dir():
        files = _files_by_name(path, fields).get("train", {})
        outputs = files[fields.target] if files.keys() == {fields.target} else []
    if real and len(outputs) == 1:
        return Text((Taught((outputs[0],), real),), is_distilled=True)
    parts = _parts_at(path, fields, "dataset.distilled_path", [], [])["train"]
    if not parts:
        raise _no_training_files(path, fields)
    return Text(tuple(parts), is_distilled=True)


def _parts_at(path: Path, fields: Fields, key: str, notes: list[str], used: list[Path]) -> dict[str, list[Part]]:
    parts: dict[str, list[Part]] = defaultdict(list)
    if not path.is_dir():
        refuse_other_formats(path)
        if not re.search(rf"{TABLE_ENDING}$|\.(txt|tab){COMPRESSED}$", path.name, re.IGNORECASE):
            raise InputError(
                f"{key} must be a folder, such as one with train.{fields.source} and train.{fields.target}, or a table "
                f"(.tsv, .csv, .jsonl or .parquet); not the file {path}."
            )
        for columns in open_columns(path, fields, None):
            parts[columns.split].append(columns)
        return parts
    found = _files_by_name(path, fields)
    for split in SPLITS:
        for name in _names_for(split, found, path, fields):
            if split == "test" and found[name].keys() == {fields.source}:
                notes.append(
                    f"{found[name][fields.source][0].name} has no references, so it is left for fastexp.predict."
                )
                used += found[name][fields.source]
                continue
            for part in _open(path, name, found[name], fields, split):
                parts[part.split if isinstance(part, SentenceColumns) else split].append(part)
    return parts


def _files_by_name(folder: Path, fields: Fields) -> dict[str, dict[str, list[Path]]]:
    """Group the files by their names without languages and endings, and then by kind: "table", "de" or "de.idx"."""
    source, target = map(re.escape, (fields.source, fields.target))
    kinds = rf"{SHARD}{TABLE_ENDING}|\.(?P<side>{source}|{target})((?P<binary>\.idx|\.bin)|(\.txt|\.xml)?{COMPRESSED})"
    pattern = re.compile(rf"(?P<name>.+?)(?:{kinds})", re.IGNORECASE)
    inner = [file for path in entries(folder) if path.is_dir() and split_named(path.name) for file in entries(path)]
    found: dict[str, dict[str, list[Path]]] = {}
    for file in (*entries(folder), *inner):
        match = pattern.fullmatch(file.relative_to(folder).as_posix())
        if match and file.is_file() and match["name"].lower() != "dict":
            name = re.sub(rf"(^|[._-])({source}-{target}|{target}-{source})(?=$|[._-])", "", match["name"], flags=re.I)
            side = match["side"] and (
                fields.source if match["side"].lower() == fields.source.lower() else fields.target
            )
            kind = f"{side}{(match['binary'] or '').lower()}" if side else "table"
            found.setdefault(name.lower().strip("._-"), {}).setdefault(kind, []).append(file)
    return found


def _names_for(split: str, found: dict[str, dict[str, list[Path]]], folder: Path, fields: Fields) -> list[str]:
    """Return the names of a split's files: the split's own, else those that mention it, else those of a lone corpus."""
    sides = {fields.source, fields.target}
    whole = [name for name, kinds in found.items() if sides <= kinds.keys() or kinds.keys() - sides]
    plain = [name for name in found if name.isalpha() and split_named(name) == split]
    if set(plain) & set(whole):
        names = [name for name in plain if name in whole]
    else:
        names = [name for name in whole if split_mentioned(name) == split] or plain
        if not names and split == "train":
            names = [name for name in whole if not split_mentioned(name)]
            names = [name for name in names if "table" not in found[name]] or names
            if len(names) > 1:
                raise InputError(f"{folder} has several corpora: {listing(names)}. Name them train, valid and test.")
    # Files such as train.tok and train.bpe hold the same sentences, unlike test2016 and test2017.
    versions = defaultdict(list)
    for name in sorted(names, key=len):
        steps = name.split(".")
        n_steps = next((k + 1 for k in range(len(steps)) if split_mentioned(steps[k])), 0)
        versions["" if name in plain else ".".join(steps[:n_steps])].append(name)
    for stem, own in versions.items():
        if len(own) > 1 and own[0] != stem:
            raise InputError(f"{folder} has several files for {split}: {listing(own)}. Keep one.")
    return sorted(own[0] for own in versions.values())


def _open(folder: Path, name: str, files: dict[str, list[Path]], fields: Fields, split: str) -> Sequence[Part]:
    """Line-aligned files are preferred to tables, and tables to fairseq's data-bin."""
    languages = fields.source, fields.target
    if files.keys() >= set(languages) or files.keys() <= set(languages):
        return [Lines(tuple(_one(folder, f"{name}.{x}", files.get(x, []), fields) for x in languages))]
    if "table" in files:
        return [columns for file in _shards(folder, files["table"]) for columns in open_columns(file, fields, split)]
    wanted: dict[str, list[Path]] = {}
    for x in languages:
        wanted |= {f"{name}.{x}.{ending}": files.get(f"{x}.{ending}", []) for ending in ("idx", "bin")}
        wanted[f"dict.{x}.txt"] = [file for file in entries(folder) if file.name.lower() == f"dict.{x}.txt".lower()]
    return [Binary(tuple(_one(folder, *item, fields) for item in wanted.items()))]


def _one(folder: Path, name: str, files: list[Path], fields: Fields) -> Path:
    if not files:
        raise _lacking(folder, name, fields)
    if len(files) > 1:
        raise InputError(f"{folder} has several files for {name}: {listing([file.name for file in files])}. Keep one.")
    return files[0]


def _shards(folder: Path, files: list[Path]) -> list[Path]:
    matches = [re.search(f"{SHARD}{TABLE_ENDING}$", file.name, re.IGNORECASE) for file in files]
    counts, names = {int(match["shards"] or 1) for match in matches if match}, listing([file.name for file in files])
    if len(counts) > 1 or len(files) > max(counts):
        raise InputError(f"{folder} has several tables for one split: {names}. Keep one.")
    if len(files) < max(counts):
        raise InputError(f"{folder} has only {len(files)} of the {max(counts)} parts of a split: {names}.")
    return files


def _no_training_files(folder: Path, fields: Fields) -> InputError:
    return _lacking(folder, f"train.{fields.source}", fields)


def _lacking(folder: Path, name: str, fields: Fields) -> InputError:
    files = entries(folder)
    for file in files:
        refuse_other_formats(file)
    return InputError(
        f"{folder} has no {name}; it holds {listing([file.name for file in files]) or 'no files'}. Each split needs a "
        f"file for dataset.source ({fields.source}) and one for dataset.target ({fields.target}), or a table such as "
        "train.tsv, train.jsonl or train.parquet."
    )
