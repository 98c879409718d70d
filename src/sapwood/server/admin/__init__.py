"""The routes of operators and trainers: probes, metrics, control, adapters and weights."""
