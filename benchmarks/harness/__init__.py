"""Runs contenders in turn, checks that their results are equal, and compares their figures."""
