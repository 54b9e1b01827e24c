"""A seeded simulator of the real store core, coordinator, folds and steps, with no threads.

world.py takes the steps. host.py, store.py, executor.py, agents.py and people.py stand in for the
actors and for all that is around them. facts.py and model.py read the log a second time, and
oracle.py, steps.py, history.py, redos.py and settled.py judge what happens by that reading.
"""
