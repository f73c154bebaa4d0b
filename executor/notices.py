"""Lines for the user about what a run decides. The command prints them, and a program logs them."""

import logging

log = logging.getLogger("coded_shuffle")
notice = log.warning
