"""One agent body for both forms of the durable calls. Workers import this module."""


def as_task(body):
    async def agent(run):
        return await body(run, run.aio)

    return agent


def as_thread(body):
    """With the blocking calls the body never yields, so it needs no event loop."""

    def agent(run):
        try:
            body(run, _Blocking(run)).send(None)
        except StopIteration as done:
            return done.value
        raise AssertionError("the body awaited something else")

    return agent


class _Blocking:
    def __init__(self, run):
        self._run = run

    def __getattr__(self, name):
        async def call(*args, **options):
            return getattr(self._run, name)(*args, **options)

        return call
