"""The executor: its queue of calls, the batches of its maps, and their large arguments."""
