"""The node's end of a connection to the coordinator."""
