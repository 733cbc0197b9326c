"""The failures that Rayloom reports to its users."""


class RayloomError(Exception):
    """A problem that the user can fix. The message is one line: the file, the cause and the remedy."""


class DivergedError(RayloomError):
    """Training produced numbers that are no result."""
