"""All that a verdict trusts. It checks what `verify.search` proposes, and imports none of it.

    index ── knowledge ── shapes ── solver      what each server can derive: `proved`
          ├─ replay                             two inputs that it cannot tell apart: `refuted`
          └─ views                              z3's second opinion, with nothing reduced

`prover` joins these into a verdict, and `derivation` turns its evidence into programs.
"""
