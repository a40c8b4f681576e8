"""The `mqtt` dataset, on paho-mqtt."""
