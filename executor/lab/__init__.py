"""A cluster on one machine, with a limited network and workers that can be slowed. Needs no root.

The benchmarks, the tests and the experiment all use it.

    The lab          cluster     a scheduler and workers, each a process of its own
                     launcher    their parent, which leaves none of them running
                     network     the closed network between them

    The experiment   command     its command line
                     experiment  chooses the trials
                     trials      runs one, and checks its output
                     results     the table and the chart
"""
