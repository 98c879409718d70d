"""What a trainer does to a running model: new weights, and lending it the device's memory."""
