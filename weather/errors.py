"""The exceptions that end a command with a message rather than a traceback."""


class InputError(ValueError):
    """Something that the user gave or must put right. The message names the cause."""


class PeerFailed(Exception):
    """Another process of this job has failed, and says why itself."""
