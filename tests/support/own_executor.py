"""An executor as a host would write it, on the public interface only: a thread for each attempt."""

import asyncio
import contextlib
import inspect
import threading


class ThreadExecutor:
    reports_agent_calls = True

    def __init__(self, agents):
        self.agents = agents
        self._stops = {}
        self._started = set()

    def provision_operator(self, request):
        return request.session_id

    def run_claimed_intent(self, activation):
        if (attempt := (activation.run_id, activation.attempt)) not in self._started:
            self._started.add(attempt)
            stoppable = threading.Event()
            threading.Thread(target=self._run, args=[activation, stoppable], daemon=True).start()
            stoppable.wait()

    def stop_session(self, session_id, reason=None):
        for stop in list(self._stops[session_id]):
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                stop()

    def inspect(self, activation):
        return "unknown"

    def _run(self, activation, stoppable):
        agent = self.agents[activation.agent]
        with activation.running() as run:
            stops = self._stops[activation.session_id] = [lambda: run.cancelled.set()]
            stoppable.set()
            output = getattr(agent, "function", agent)(run)
            if inspect.isawaitable(output):
                output = asyncio.run(_stoppably(output, stops))
            activation.complete(output)


async def _stoppably(pending, stops):
    task = asyncio.current_task()
    stops.append(lambda: task.get_loop().call_soon_threadsafe(task.cancel))
    return await pending
