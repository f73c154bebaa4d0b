"""How workers hold values and send them to each other, for jobs on files and for DataFrames.

protocol     a server's share of a plan, and what servers ask of each other. Start here
attempt      carries that out on one server, over a transport
coding       XORs and decodes one round's messages
compression  compresses values before they are XORed
calls        one request from a worker to another, and its reply
store        holds a worker's bytes, and spills those that do not fit
buffers      reuses large arrays
counters     counts bytes and seconds for the report
"""
