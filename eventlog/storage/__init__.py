"""The log on disk. Nothing else imports lmdb."""
