"""The actions of a speed policy that are safe to take where no run of the program can check them."""

from passopt.catalogue import CFG_COMMON
from passopt.policy.actions import Action

# Most edits help now and then, and cost 20% or more elsewhere. These never cost a hot training function over 12%.
GENTLE_EDITS = frozenset(
    {
        *(Action("drop", (name,)) for name in ("jump-threading", "loop-load-elim", CFG_COMMON)),
        *(Action("append", (option,)) for option in ("-slp-threshold=4", "-unswitch-threshold=400")),
        *(Action("insert", (name,)) for name in ("gvn-hoist", "slp-vectorizer", "loop-unroll<O3;partial;runtime>")),
    }
)
