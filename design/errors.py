"""The error for a user's mistake."""


class InputError(ValueError):
    """Bad arguments or input. The message names the cause; commands exit with status 2."""
