"""One instance's publishing: straight to the broker or, with checkpoints, through the host."""

import logging
import sys
from collections.abc import Sequence
from typing import Any, Final

from granules.kernel.state import ACTIVATED, INITIALIZE
from granules.model.errors import GraphError, NoSubscriber
from granules.node.data.outages import is_outage, outage
from granules.node.edges.port import EdgePort
from granules.node.instance import Instance
from granules.node.services.broker import NodeBroker
from granules.plugin.broker import Broker
from granules.plugin.topics import check_topic, portable
from granules.wire.protocol.frames import HOST, PUBLISHES
from granules.wire.protocol.plan import REPORT_WINDOW

MOST_TOPICS: Final = 10_000


class Publisher:
    """With checkpoints, values wait in the host as reports do, and so are published once."""

    __slots__ = ("broker", "dropped", "instance", "port", "topic")

    def __init__(self, instance: Instance, broker: NodeBroker) -> None:
        self.instance, self.broker = instance, broker
        self.dropped = 0
        self.topic: object = self  # the last one, which need not be checked again
        self.port: EdgePort | None = None
        if instance.job.plan.checkpointed:
            self.port = EdgePort(instance, "publishes", "same")
            self.port.connect(instance.stage + instance.size + instance.index, HOST, REPORT_WINDOW)

    def publish(self, topic: str, values: Sequence[tuple[Any, Any]], now: Any = False) -> None:
        """It is called without the node's lock."""
        instance, ends = self.instance, self.broker
        if topic != self.topic:
            self._begin(topic)
        if instance.job.cancelled or instance.life.state is not ACTIVATED:
            instance.check_live()
        if instance.restoring:
            return
        keyed, broker, tally = values, ends.built or self._connect(), ends.tally
        if len(values) > 1 or values[0][1] is not None:
            keyed = [(value, portable(key)) for value, key in values]
        tally.meter, handled = instance.meter, sys.exception()
        try:
            if self.port is not None and not now:
                broker.check(topic, keyed)
                for value, key in keyed:
                    self.port.put(self.port.outlets[0], *ends.pack((topic, value, key)))
            elif publishing := broker.publish(topic, keyed):
                ends.wait(instance, topic, publishing)
        except NoSubscriber:
            if not instance.life.stopped:
                raise
            self.dropped += len(keyed)  # the stop has ended the subscriber's input
        except Exception as error:
            if is_outage(error, handled):
                outage(error)
            raise
        else:
            instance.meter.published += len(keyed)

    def close(self) -> None:
        if self.dropped:
            message = "%s published %d values that no subscriber took, as its job had been stopped"
            logging.getLogger("granules").warning(message, self.instance, self.dropped)

    def _connect(self) -> Broker:
        try:
            return self.broker.broker()
        except Exception as error:
            outage(error)
            raise

    def _begin(self, topic: str) -> None:
        """Checks a topic, and tells the host if the job subscribes to any or has checkpoints."""
        instance, job = self.instance, self.instance.job
        if instance.life.state is INITIALIZE:
            raise GraphError("setup cannot publish: use Schedule(at_start=True)")
        self.topic = check_topic(topic, published=True)
        known = instance.number, topic if len(job.topics) < MOST_TOPICS else "*"
        if (self.port or job.claims) and known not in job.topics:
            with job.links.lock:
                job.topics.add(known)
                job.links.post(HOST, (PUBLISHES, job.id, *known))
