"""The nodes as the host sees them, and the services that it gives them."""
