"""Planning a job, and following it while it runs."""
