"""The worker's process: runs the steps that the scheduler has planned."""
