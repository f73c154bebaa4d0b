"""Coded MapReduce (Li, Maddah-Ali, Yu and Avestimehr, arXiv:1604.07086).

There is a batch for each r of the K servers, and each r + 1 of them exchange what they lack.
That is the asymmetric scheme's array, laid on all servers and with nobody else to send.
"""

from design.scheme import Scheme
from design.schemes.asymmetric import array, count

SCHEMES = [Scheme("conventional", "peers", lambda K: range(1, K + 1), array, count)]
