"""What a process has from its start to its end, whatever becomes of its config."""

from collections.abc import Sequence
from functools import partial
from typing import BinaryIO

from prometheus_client import CollectorRegistry, ProcessCollector

from gateway.auth.issued_keys import IssuedKeys
from gateway.config import Loaded
from gateway.config.load import scrub
from gateway.runtime.stores import Stores
from gateway.telemetry.access_log import AccessLog
from gateway.telemetry.record import RecordReader
from middleware.agents.layers.metrics import ToolMetrics, TurnMetrics
from middleware.clock import Clock
from middleware.governance.audit import Audit
from middleware.layers import Metrics


class Services:
    def __init__(
        self,
        loaded: Loaded,
        log_to: BinaryIO | None,
        keep_spend: bool,
        clock: Clock,
        record_readers: Sequence[RecordReader],
    ) -> None:
        config, self.clock = loaded.config, clock
        self.secrets = loaded.secrets()
        """Of every config so far."""
        self.scrub = partial(scrub, self.secrets)
        self.stores = Stores(loaded, keep_spend, clock)
        self.audit = Audit(self.stores.oversight, clock, self.scrub)
        self.issued_keys = IssuedKeys(self.stores.oversight, self.stores.ledger.ledger, self.audit)
        self.access_log = AccessLog(log_to, config.workers > 1) if log_to and config.access_log else None
        self.record_readers: list[RecordReader] = [self.access_log.add] if self.access_log else []
        self.record_readers += record_readers
        self.registry = CollectorRegistry()
        self.metrics = Metrics(self.registry, clock=clock)
        self.agent_metrics = TurnMetrics(self.registry), ToolMetrics(self.registry, clock)
        self.registry.register(self.audit)
        ProcessCollector(registry=self.registry)
