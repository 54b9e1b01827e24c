"""The store's rules: a command becomes events or a refusal.

Each module has `check_*` functions, which judge one event against the ledger, and commands, which
answer duplicates and build events. `rules.check` runs for every event, live and in `verify`.
"""
