"""From the settings to a worker that is ready: sizing, building and warming up."""
