"""Two made-up languages, which a small model learns in seconds, and whose words do not line up one to one."""

import random
from pathlib import Path

HELD_OUT_PAIRS = 100
PAIRS_PER_NOUN = 20
"""There are as many adjectives and verbs as nouns, so the vocabulary grows with the corpus."""
CLAUSES = 3


def write_demo(folder: Path, source: str, target: str, n_pairs: int) -> None:
    # The source puts adjectives first and the verb last. The target does neither, and may add an article.
    generator = random.Random(0)

    def pick(options: str | list[tuple[str, str]]) -> int:
        return int(generator.random() * len(options))  # Only random() is the same in every version of Python.

    def word(consonants: str, vowels: str) -> str:
        return "".join(consonants[pick(consonants)] + vowels[pick(vowels)] for _ in range(3))

    nouns, adjectives, verbs = (
        [(word("bdgkmnrz", "aeiu"), word("fhlpstvw", "aeoy")) for _ in range(n_pairs // PAIRS_PER_NOUN)]
        for _ in range(3)
    )

    def phrase() -> tuple[list[str], list[str]]:
        noun = nouns[pick(nouns)]
        described = [adjectives[pick(adjectives)] for _ in range(int(generator.random() * 3))]
        article = ["lo"] if generator.random() < 0.2 else []
        return [*(a for a, _ in described), noun[0]], [*article, noun[1], *(b for _, b in described)]

    def clause() -> tuple[str, str]:
        subject, verb, thing = phrase(), verbs[pick(verbs)], phrase()
        return " ".join([*subject[0], *thing[0], verb[0]]), " ".join([*subject[1], verb[1], *thing[1]])

    for split, size in [("train", n_pairs), ("valid", HELD_OUT_PAIRS), ("test", HELD_OUT_PAIRS)]:
        pairs = [[clause() for _ in range(CLAUSES)] for _ in range(size)]
        for side, language in enumerate((source, target)):
            lines = (", ".join(part[side] for part in pair) + ".\n" for pair in pairs)
            (folder / f"{split}.{language}").write_bytes("".join(lines).encode())
