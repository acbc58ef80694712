"""Foreign input, turned into an ordinary job."""
