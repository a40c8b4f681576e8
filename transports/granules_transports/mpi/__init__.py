"""Nodes on the ranks of an MPI job. Importing this does not load MPI."""
