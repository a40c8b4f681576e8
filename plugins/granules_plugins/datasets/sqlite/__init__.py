"""SQLite tables and queries."""
