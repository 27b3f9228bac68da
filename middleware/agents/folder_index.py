"""A full-text index over a folder's text files, in SQLite's FTS5. It is built once, in memory."""

import asyncio
import re
import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path

from middleware.context import Passage, Turn
from middleware.units import parse_positive_count

SUFFIXES = (".md", ".markdown", ".txt", ".rst")
MAX_TEXT = 256 * 2**20
_PASSAGE_CHARACTERS = 1_200
_MAX_WORDS = 64
_BOMS = (b"\xff\xfe", b"\xfe\xff")
_COMMON = frozenset(
    (
        *("a", "an", "and", "are", "as", "at", "be", "but", "by", "can", "do", "does", "for", "from", "how"),
        *("i", "if", "in", "is", "it", "me", "my", "of", "on", "or", "s", "so", "that", "the", "this", "to"),
        *("was", "we", "what", "when", "where", "which", "who", "why", "will", "with", "you", "your"),
    )
)


class FolderIndex:
    """A retriever. It ranks by BM25, over words with their English endings taken off."""

    def __init__(self, folder: str | PathLike[str], *, passages: int = 4) -> None:
        self._count = parse_positive_count(passages)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="index")
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute(
            "CREATE VIRTUAL TABLE passages USING fts5(text, source, tokenize = 'porter unicode61')"
        )
        with self._database:
            added = self._database.executemany("INSERT INTO passages VALUES (?, ?)", _passages(Path(folder)))
        if added.rowcount <= 0:
            raise ValueError(f"the folder has no text in files that end in {', '.join(SUFFIXES)}")

    async def __call__(self, ctx: Turn) -> list[Passage]:
        words = [
            word
            for word in dict.fromkeys(re.findall(r"\w+", ctx.input[:20_000].lower()))
            if word not in _COMMON
        ]
        if not words:
            return []
        # In quotes, a word is never an operator.
        query = " OR ".join(f'"{word}"' for word in words[:_MAX_WORDS])
        return await asyncio.wrap_future(self._thread.submit(self._search, query))

    def _search(self, query: str) -> list[Passage]:
        statement = "SELECT text, source FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT ?"
        return [Passage(*row) for row in self._database.execute(statement, (query, self._count))]


def _passages(folder: Path) -> Iterator[tuple[str, str]]:
    if not folder.is_dir():
        raise ValueError("there is no such folder")
    size = 0
    for path in sorted(folder.rglob("*")):
        source = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in source.parts)
        if hidden or path.suffix.lower() not in SUFFIXES or not path.is_file():
            continue
        if (size := size + path.stat().st_size) > MAX_TEXT:
            raise ValueError(
                f"the folder has more than {MAX_TEXT >> 20} MiB of text; use a retriever of your own"
            )
        name = source.as_posix().encode(errors="replace").decode()
        yield from ((passage, name) for passage in _split(_text_of(path.read_bytes())))


def _text_of(data: bytes) -> str:
    try:
        return data.decode("utf-16" if data.startswith(_BOMS) else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _split(text: str) -> Iterator[str]:
    """Whole paragraphs where they fit. A heading begins a passage."""
    passage = ""
    for paragraph in re.split(r"\n\s*\n", "\n".join(text.splitlines())):
        for piece in re.findall(
            rf"(?s)\S.{{0,{_PASSAGE_CHARACTERS}}}(?=\s|\Z)|\S{{{_PASSAGE_CHARACTERS}}}", paragraph
        ):
            only_headings = all(line.startswith("#") for line in passage.splitlines() if line)
            too_long = len(passage) + len(piece) > _PASSAGE_CHARACTERS * (1 + only_headings)
            if passage and (too_long or (piece.startswith("#") and not only_headings)):
                yield passage
                passage = ""
            passage = f"{passage}\n\n{piece}" if passage else piece
    if passage:
        yield passage
