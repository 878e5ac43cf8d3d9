"""`python -m benchmarks chaos`: streams must survive faults unchanged."""
