"""A seeded simulator of the real admission rules, folds and coordinator step, with no threads.

world.py takes the steps. host.py, store.py, executor.py and people.py stand in for the actors and
for all that is around them. model.py, oracle.py and settled.py judge what happens.
"""
