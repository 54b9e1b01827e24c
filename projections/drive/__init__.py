"""The coordinator's step: messages in, effects out, with no threads and no writes."""
