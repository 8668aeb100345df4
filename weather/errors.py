"""The one exception that commands show as a message rather than a traceback."""


class InputError(ValueError):
    """Something that the user gave or must put right. The message names the cause."""
