"""Stands in for what steps act on."""

from collections import Counter


class World:
    """Counts calls. Each of `blips` fails its first one."""

    def __init__(self, *blips):
        self.calls, self._blips = Counter(), blips

    def __call__(self, name):
        self.calls[name] += 1
        if name in self._blips and self.calls[name] == 1:
            raise ConnectionError(name)
        return name
