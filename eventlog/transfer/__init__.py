"""Moving history between logs: exports, imports and backups."""
