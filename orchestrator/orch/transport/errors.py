"""What a transport raises."""


class DialError(Exception):
    """The host could not be reached. The message gives the reason and the fix."""
