"""How each system runs a workload.

An engine is a function that takes an empty directory and a workload, runs the workload durably
in that directory, has the workload check the results and returns the seconds that the run took.
Opening the store and describing the graph are not timed.
"""
