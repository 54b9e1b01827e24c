"""The coordinator actor, beside its pure step: messages in, effects out."""
