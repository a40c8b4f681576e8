"""What runs inside a frozen program, before its script."""
