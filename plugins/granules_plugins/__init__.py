"""The built-in datasets, launchers and observers."""
