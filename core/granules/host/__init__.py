"""The side of Granules that lives in the application."""
