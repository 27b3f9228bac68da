"""What a process has from its start to its end, whatever becomes of its config."""

from functools import partial
from typing import BinaryIO

from prometheus_client import CollectorRegistry, ProcessCollector

from gateway.admin.register import Register
from gateway.config import Loaded
from gateway.config.load import scrub
from gateway.http.access_log import AccessLog
from gateway.stores import Stores
from middleware.audit import Audit
from middleware.clock import Clock
from middleware.layers import Metrics
from middleware.layers.agent_metrics import ToolMetrics, TurnMetrics


class Lasting:
    def __init__(self, loaded: Loaded, log_to: BinaryIO | None, keep_spend: bool, clock: Clock) -> None:
        config, self.clock = loaded.config, clock
        self.secrets = loaded.secrets()
        """Of every config so far."""
        self.scrub = partial(scrub, self.secrets)
        self.stores = Stores(loaded, keep_spend, clock)
        self.audit = Audit(self.stores.oversight, clock, self.scrub)
        self.register = Register(self.stores.oversight, self.stores.ledger.ledger, self.audit)
        self.access_log = AccessLog(log_to, config.workers > 1) if log_to and config.access_log else None
        self.registry = CollectorRegistry()
        self.metrics = Metrics(self.registry, clock=clock)
        self.agent_metrics = TurnMetrics(self.registry), ToolMetrics(self.registry, clock)
        self.registry.register(self.audit)
        ProcessCollector(registry=self.registry)
