"""A full-text index over a folder's text files, in SQLite's FTS5.

It is built once, in memory. Searches run on one thread of its own, and an input is never read as a query.
"""

import asyncio
import codecs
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
"""The most bytes that a folder's text files may have in all."""
_PASSAGE_CHARACTERS = 1_200
_MAX_INPUT_CHARACTERS = 20_000
_MAX_QUERY_WORDS = 64
_UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_STOP_WORDS = frozenset(
    (
        *("a", "an", "and", "are", "as", "at", "be", "but", "by", "can", "do", "does", "for", "from", "how"),
        *("i", "if", "in", "is", "it", "me", "my", "of", "on", "or", "s", "so", "that", "the", "this", "to"),
        *("was", "we", "what", "when", "where", "which", "who", "why", "will", "with", "you", "your"),
    )
)
_BLANK_LINE = re.compile(r"\n\s*\n")
_PIECE = re.compile(
    rf"""
      \S .{{0,{_PASSAGE_CHARACTERS}}} (?=\s|\Z)  # as many whole words as fit in a passage,
    | \S{{{_PASSAGE_CHARACTERS}}}                # or else the start of a word that is longer than one
    """,
    re.VERBOSE | re.DOTALL,
)


class FolderIndex:
    """A retriever over a folder's text files: `Agent(..., retrieval=FolderIndex("help"))`.

    It reads the `.md`, `.markdown`, `.txt` and `.rst` files now, and finds the best `passages` for each
    turn's input. It ranks by BM25, over words with their English endings taken off.

    Raises `ValueError` if the folder is missing, has no text, or has more than 256 MiB.
    """

    def __init__(self, folder: str | PathLike[str], *, passages: int = 4) -> None:
        self._max_passages = parse_positive_count(passages)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="index")
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute(
            "CREATE VIRTUAL TABLE passages USING fts5(text, source, tokenize = 'porter unicode61')"
        )
        rows = ((passage.text, passage.source) for passage in _passages_in(Path(folder)))
        with self._database:
            added = self._database.executemany("INSERT INTO passages VALUES (?, ?)", rows)
        if added.rowcount <= 0:
            raise ValueError(f"the folder has no text in files that end in {', '.join(SUFFIXES)}")

    async def __call__(self, ctx: Turn) -> list[Passage]:
        """Returns the passages that best match the turn's input, the best first."""
        words = _search_words(ctx.input)
        if not words:
            return []
        # In quotes, a word is never an operator.
        query = " OR ".join(f'"{word}"' for word in words)
        return await asyncio.wrap_future(self._thread.submit(self._search, query))

    def _search(self, query: str) -> list[Passage]:
        statement = "SELECT text, source FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT ?"
        rows = self._database.execute(statement, (query, self._max_passages))
        return [Passage(text, source) for text, source in rows]


def _search_words(text: str) -> list[str]:
    """Returns the first distinct words of a text that are worth searching for."""
    all_words = re.findall(r"\w+", text[:_MAX_INPUT_CHARACTERS].lower())
    words = [word for word in dict.fromkeys(all_words) if word not in _STOP_WORDS]
    return words[:_MAX_QUERY_WORDS]


def _passages_in(folder: Path) -> Iterator[Passage]:
    if not folder.is_dir():
        raise ValueError("there is no such folder")
    total_size = 0
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in relative.parts)
        if is_hidden or path.suffix.lower() not in SUFFIXES or not path.is_file():
            continue
        total_size += path.stat().st_size
        if total_size > MAX_TEXT:
            raise ValueError(
                f"the folder has more than {MAX_TEXT >> 20} MiB of text; use a retriever of your own"
            )
        source = relative.as_posix().encode(errors="replace").decode()  # a name may not be valid Unicode
        for text in _split(_decode(path.read_bytes())):
            yield Passage(text, source)


def _decode(data: bytes) -> str:
    encoding = "utf-16" if data.startswith(_UTF16_BOMS) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _split(text: str) -> Iterator[str]:
    """Splits a file's text into passages, of whole paragraphs where they fit."""
    passage = ""
    for piece in _pieces_of(text):
        if not passage:
            passage = piece
        elif _belongs_to(passage, piece):
            passage = f"{passage}\n\n{piece}"
        else:
            yield passage
            passage = piece
    if passage:
        yield passage


def _pieces_of(text: str) -> Iterator[str]:
    """Yields each paragraph, or its parts if it is longer than a passage."""
    with_plain_newlines = "\n".join(text.splitlines())
    for paragraph in _BLANK_LINE.split(with_plain_newlines):
        yield from _PIECE.findall(paragraph)


def _belongs_to(passage: str, piece: str) -> bool:
    """Whether a piece continues a passage. A heading begins a passage, and stays with what follows it."""
    length = len(passage) + len(piece)
    has_only_headings = all(line.startswith("#") for line in passage.splitlines() if line)
    if has_only_headings:
        return length <= 2 * _PASSAGE_CHARACTERS
    return length <= _PASSAGE_CHARACTERS and not piece.startswith("#")
