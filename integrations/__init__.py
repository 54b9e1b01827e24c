"""graphfold for other libraries' agents, models and traces. Each library is an extra."""
