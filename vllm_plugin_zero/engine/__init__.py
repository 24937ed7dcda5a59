"""What both the scheduler and the workers need."""
