"""The default broker, which sends each value straight to the instances that want it.

Every rank holds the table of subscribers, which the host keeps up to date. A subscription ends in
step with its values: every rank is told to stop publishing to it, and sends a seal after its last
value. The subscriber's input ends once it has the seal of every living rank.

The values of a job with checkpoints go through a journal in the host, which can send them again.
"""
