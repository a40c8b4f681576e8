"""`Map`: calls a function on each record, outside the rounds, and keeps the order."""
