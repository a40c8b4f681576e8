"""What the host and the nodes say to each other: frames, orders, plans and failures."""
