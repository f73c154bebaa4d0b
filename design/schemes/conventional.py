"""Coded MapReduce (Li, Maddah-Ali, Yu and Avestimehr, arXiv:1604.07086).

There is a batch for each r of the K servers, and each r + 1 of them exchange what they lack.
That is the asymmetric scheme's array, laid on all servers and with nobody else to send. Other
arrays whose columns send to each other use the same `plan`.
"""

from design.exchange import exchange
from design.plan import Batch, Message, Plan
from design.scheme import Scheme, SchemeInstance
from design.schemes import asymmetric


def plan(instance: SchemeInstance) -> Plan:
    servers = asymmetric.fast_servers(instance.a) + asymmetric.slow_servers(instance.b)
    servers = asymmetric.with_functions(servers, instance.functions)
    batches: list[Batch] = []
    messages: list[Message] = []
    for r, share in instance.mix.items():
        rows, cliques = instance.scheme.array(instance.K, r)
        batch_share = share / len(rows)
        batch_of_row = []
        for row in rows:
            batch_of_row.append(len(batches))
            batches.append(Batch(batch_share, asymmetric.names_of(row, servers)))
        for xor in asymmetric.xors_of(cliques, servers):
            terms = xor.terms(batch_of_row)
            if xor.idle:  # a member that wants nothing holds every term, as a slow server does
                messages.append(Message(xor.idle[0], xor.receivers, terms))
            else:
                messages += exchange(xor.receivers, terms)
    return Plan(tuple(servers), tuple(batches), tuple(messages))


SCHEMES = [
    Scheme("conventional", "peers", lambda K: range(1, K + 1), asymmetric.array, asymmetric.count)
]
