"""The `"kafka"` dataset, on confluent-kafka."""
