"""One instance's publishing: straight to the broker or, with checkpoints, through the host."""

import logging
from collections.abc import Sequence
from typing import Any, Final

from granules.kernel.state import INITIALIZE
from granules.model.errors import GraphError, NoSubscriber
from granules.node.edges.port import EdgePort
from granules.node.instance import Instance
from granules.node.services.broker import NodeBroker
from granules.plugin.topics import check_topic, portable
from granules.wire.frames import HOST, PUBLISHES
from granules.wire.plan import REPORT_WINDOW

MOST_TOPICS: Final = 10_000


class Publisher:
    """With checkpoints, values wait in the host as reports do, and so are published once."""

    __slots__ = ("broker", "dropped", "instance", "port")

    def __init__(self, instance: Instance, broker: NodeBroker) -> None:
        self.instance, self.broker = instance, broker
        self.dropped = 0
        self.port: EdgePort | None = None
        if instance.job.plan.checkpointed:
            self.port = EdgePort(instance, "publishes", "same")
            self.port.connect(instance.stage + instance.size + instance.index, HOST, REPORT_WINDOW)

    def publish(self, topic: str, values: Sequence[tuple[Any, Any]]) -> None:
        """It is called without the node's lock."""
        instance, broker = self.instance, self.broker.broker()
        if instance.life.state is INITIALIZE:
            raise GraphError("setup cannot publish: use Schedule(at_start=True)")
        check_topic(topic, published=True)
        instance.check_live()
        keyed = [(value, portable(key)) for value, key in values]
        job = instance.job
        if (self.port or job.claims) and (instance.number, topic) not in job.topics:
            self._announce(topic)
        before = self.broker.tally.bytes
        try:
            if self.port is not None:
                broker.check(topic, keyed)
                for value, key in keyed:
                    self.port.put(self.port.outlets[0], *self.broker.pack((topic, value, key)))
            elif publishing := broker.publish(topic, keyed):
                self.broker.wait(instance, topic, publishing)
            if instance.links.ready:  # a subscriber on this node
                with instance.links.lock:
                    instance.links.pool.fill()
        except NoSubscriber:
            if not instance.life.stopped:
                raise
            self.dropped += len(keyed)  # the stop has ended the subscriber's input
        else:
            instance.meter.published += len(keyed)
            instance.meter.published_bytes += self.broker.tally.bytes - before

    def close(self) -> None:
        if self.dropped:
            message = "%s published %d values that no subscriber took, as its job had been stopped"
            logging.getLogger("granules").warning(message, self.instance, self.dropped)

    def _announce(self, topic: str) -> None:
        """Tells the host of a topic, which the job may subscribe to, or the application close."""
        instance, job = self.instance, self.instance.job
        with job.links.lock:
            known = instance.number, topic if len(job.topics) < MOST_TOPICS else "*"
            if known not in job.topics:
                job.topics.add(known)
                job.links.post(HOST, (PUBLISHES, job.id, *known))
