"""What host and nodes say to each other: values, frames, plans and keys."""
