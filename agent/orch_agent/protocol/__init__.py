"""What the coordinator and the agent say to each other. Both import this package."""
