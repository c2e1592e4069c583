"""What passes between a job's processes and its sentinel."""
