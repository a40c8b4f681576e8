from collections import deque

import pytest


class Network:
    """Links that keep their own order, and are each as slow as `random` pleases."""

    def __init__(self, random):
        self.random = random
        self.links = {}  # those with frames on their way
        self.speeds = {}

    def send(self, source, target, deliver):
        self.links.setdefault((source, target), deque()).append(deliver)

    def step(self, moves=None):
        """Delivers a frame or makes one of `moves`. False means that nothing can happen."""
        choices = [*self.links, *(moves or ())]
        if not choices:
            return False
        for choice in choices:
            if choice not in self.speeds:
                self.speeds[choice] = self.random.choice([1, 8, 64])
        (choice,) = self.random.choices(choices, [self.speeds[choice] for choice in choices])
        if link := self.links.get(choice):
            deliver = link.popleft()
            if not link:
                del self.links[choice]
            deliver()
        else:
            moves[choice]()
        return True


@pytest.fixture(scope="session")
def network():
    return Network
