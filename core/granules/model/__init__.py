"""What users describe work with: tasks, graphs and errors."""
