"""What an instance has by key, and the event time that fires its timers."""
