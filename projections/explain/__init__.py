"""The facts behind `status`, `why` and the report, in words."""
