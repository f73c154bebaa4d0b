"""How the library tells its caller that something is amiss: by an error, or by a notice."""

import logging

log = logging.getLogger("coded_shuffle")
#: Say what was assumed or left out, and go on. The commands print notices on stderr.
notice = log.warning


class InputError(ValueError):
    """Bad arguments or input. The message names the cause; commands exit with status 2.

    A message puts a Python argument in backticks, as `lam` or `overwrite=True`, and the commands
    print its flag in that place.
    """


class Unrecoverable(Exception):
    """The surviving servers cannot finish the job without mapping again."""
