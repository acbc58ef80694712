"""What every layer speaks of: the verdict on a job, and shared wording."""
