"""Metrics as a reply: text for Prometheus, or a snapshot for the supervisor, which adds its workers' up."""

from typing import NamedTuple

import msgspec
from multidict import CIMultiDict
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from middleware import Reply

SNAPSHOT_TYPE = "application/x-scallion-snapshot"

Series = tuple[str, tuple[tuple[str, str], ...]]
"""A sample's name and labels."""


class Family(NamedTuple):
    """A metric's name, help text and type."""

    name: str
    meaning: str
    kind: str


Snapshot = dict[Family, dict[Series, float]]
read_snapshot = msgspec.msgpack.Decoder(Snapshot).decode


def as_text(collector: Collector) -> Reply:
    headers = CIMultiDict({"content-type": CONTENT_TYPE_PLAIN_0_0_4})
    return Reply(body=generate_latest(collector), headers=headers)


def as_snapshot(collector: Collector) -> Reply:
    snapshot: Snapshot = {}
    for metric in collector.collect():
        values: dict[Series, float] = {}
        for sample in metric.samples:
            values[sample.name, tuple(sample.labels.items())] = float(sample.value)
        snapshot[Family(metric.name, metric.documentation, metric.type)] = values
    return Reply(body=msgspec.msgpack.encode(snapshot), headers=CIMultiDict({"content-type": SNAPSHOT_TYPE}))
