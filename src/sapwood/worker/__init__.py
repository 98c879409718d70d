"""The process that owns the device and runs the step loop."""
