"""The transport between the processes of one machine, on shared memory."""
