"""The folders that `sync: true` makes on a node: filling them, reading them back, and removing them."""
