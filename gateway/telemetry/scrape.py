"""Metrics as a reply: text for Prometheus, or a snapshot for the supervisor, which adds its workers' up.

A scrape can have half a million samples. So it is made and sent a few rows at a time, as fast as its reader
takes it, and its lines are filled into a template: `generate_latest` would take ten times as long.
"""

import sys
from array import array
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from gateway.telemetry.pacing import Pacer
from middleware.metric_tables import Row, Table, TableCollector

TEXT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
SNAPSHOT_TYPE = "application/x-scallion-snapshot"


class Family(NamedTuple):
    """What rows have in common."""

    name: str
    meaning: str
    kind: str
    sample_name: str
    labels: tuple[str, ...] = ()
    bounds: tuple[str, ...] = ()
    """With these, each row is a whole histogram."""


Families = Iterable[tuple[Family, Iterable[Row]]]
"""Those of one name are next to each other."""
Snapshot = dict[Family, dict[tuple[str, ...], Sequence[float]]]

_decode_part = msgspec.json.Decoder(tuple[Family, list[tuple[tuple[str, ...], tuple[float, ...]]]]).decode


class Registry(CollectorRegistry):
    """A registry that can also be read row by row."""

    def __init__(self) -> None:
        super().__init__()
        self._collectors: dict[Collector, None] = {}

    def register(self, collector: Collector) -> None:
        super().register(collector)
        self._collectors[collector] = None

    def unregister(self, collector: Collector) -> None:
        super().unregister(collector)
        del self._collectors[collector]

    def families(self) -> Families:
        for collector in list(self._collectors):
            metrics = collector.tables() if isinstance(collector, TableCollector) else collector.collect()
            for metric in metrics:
                if isinstance(metric, Table):
                    yield _family_of(metric), metric.rows
                else:
                    yield from _families_in(metric)


async def as_text(families: Families, pacer: Pacer) -> AsyncIterator[bytes]:
    name = ""
    for family, rows in families:
        if family.name != name:
            name = family.name
            yield generate_latest(_Heading(family))
        fill = _template_of(family).format
        async for part in pacer.parts(rows):
            lines = [
                fill(*map(_escaped, labels), *map(repr, map(float, numbers))) for labels, numbers in part
            ]
            yield "".join(lines).encode()


async def as_snapshot(families: Families, pacer: Pacer) -> AsyncIterator[bytes]:
    """Lines of JSON, each with a family and some of its rows."""
    for family, rows in families:
        yield msgspec.json.encode((family, [])) + b"\n"
        async for part in pacer.parts(rows):
            yield msgspec.json.encode((family, part)) + b"\n"


def add_to_snapshot(snapshot: Snapshot, line: bytes) -> None:
    """Takes in one line of `as_snapshot`."""
    family, rows = _decode_part(line)
    known = snapshot.setdefault(family, {})
    for labels, numbers in rows:
        known[tuple(map(sys.intern, labels))] = array("d", numbers)  # both save most of the memory


class _Heading(Collector):
    """A metric with no samples, whose text is its HELP and TYPE lines."""

    def __init__(self, family: Family) -> None:
        self._family = family

    def collect(self) -> Iterator[Metric]:
        yield Metric(self._family.name, self._family.meaning, self._family.kind)


def _family_of(table: Table) -> Family:
    sample_name = f"{table.name}_total" if table.kind == "counter" else table.name
    return Family(table.name, table.meaning, table.kind, sample_name, table.labels, table.bounds)


def _families_in(metric: Metric) -> Families:
    rows: dict[Family, list[Row]] = defaultdict(list)
    for sample in metric.samples:
        family = Family(metric.name, metric.documentation, metric.type, sample.name, tuple(sample.labels))
        rows[family].append((tuple(sample.labels.values()), (sample.value,)))
    return rows.items() or [(Family(metric.name, metric.documentation, metric.type, metric.name), [])]


def _template_of(family: Family) -> str:
    """A row's lines, for `str.format` to fill with its labels' values and then its numbers."""
    places = {label: f"{{{index}}}" for index, label in enumerate(family.labels)}

    def line(suffix: str, number: int, **more_labels: str) -> str:
        pairs = ",".join(f'{label}="{value}"' for label, value in sorted((places | more_labels).items()))
        braced = "{{" + pairs + "}}" if pairs else ""
        return f"{family.sample_name}{suffix}{braced} {{{len(places) + number}}}\n"

    if not family.bounds:
        return line("", 0)
    buckets = [line("_bucket", number, le=bound) for number, bound in enumerate(family.bounds)]
    return "".join([*buckets, line("_count", len(buckets) - 1), line("_sum", len(buckets))])


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
