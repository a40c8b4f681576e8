"""Following files and folders as they grow."""
