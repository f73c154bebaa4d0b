"""All that a verdict trusts. It checks what `verify.search` proposes, and imports none of it.

Begin at `prover`, which joins these into a verdict on one plan:

    index        the plan, arranged for looking things up
    sandbox      runs the search on copies, and takes back only data
    knowledge    what each server can derive, by three rules. If that suffices: `proved`
    shapes       has z3 check the decoders in those rules, through `solver`
    replay       runs two inputs that a server cannot tell apart: `refuted`
    views        z3's second opinion, with nothing simplified
    derivation   turns the rules that were applied into a program, of the steps in `evidence`

`losses` judges the plans for survivors, and `theorem` schemes at every size. `optimality` says how
good a proved plan is, from a certificate that `bounds` checks.
"""
