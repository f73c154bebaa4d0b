"""What passes between the client, the scheduler and the workers, as frozen data.

`requests` lists all that a worker can be asked, and `duties` what it does in one round.
"""
