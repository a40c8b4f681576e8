"""A node: the process that runs instances. `main` builds its parts, and `job` those of one job."""
