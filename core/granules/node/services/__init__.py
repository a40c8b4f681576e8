"""What a node does for the host beside running jobs: calls, prints, modules and shared arrays."""
