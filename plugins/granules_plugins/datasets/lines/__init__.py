"""Cutting a file of text into partitions and blocks of whole lines, for every format of lines."""
