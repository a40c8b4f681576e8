"""The `granules` command and its apps, written on the public API alone."""
