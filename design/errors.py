"""The errors that callers tell apart."""


class InputError(ValueError):
    """Bad arguments or input. The message names the cause; commands exit with status 2."""


class Unrecoverable(Exception):
    """The surviving servers cannot finish the job without mapping again."""
