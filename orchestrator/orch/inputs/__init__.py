"""From what users write, and from other tools' input, to a Launch."""
