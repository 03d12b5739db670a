"""The faults that both clients must meet in the same way, under docs/orchestrator.md's rules.

A script's line is a command to the client and its reply, or "!" and an event of stage.py's.
"other:" addresses a second client, of the same kind, that reaches the server directly. $NAME is a
sequence's id. Each script starts with a sequence `a` that holds the rows 1 and 3.
"""

from dataclasses import dataclass


@dataclass
class Scenario:
    script: str
    retry_seconds: float = 0
    timeout_seconds: float = 60
    give_up: bool = True
    flags: tuple[str, ...] = ()
    as_released: bool = False  # Whether the first client sees a server of the first release.


PATIENT = {"retry_seconds": 60}
HASTY = {"timeout_seconds": 2}

OUTAGE_WITH_A_TAKEOVER = """
    ! cut
    other: attach mine $a -> ok
    other: step 5 mine -> ok 3
    step 9 a -> lost
    ! mend
    ! until create b -> ok
    step 4 b -> ok 4
    release b -> ok
    ! close
    other: look mine -> ok 3
"""
RESTART = """
    create b -> ok
    create c -> ok
    write b 1 7 -> ok
    ! restart
    step 5 a -> lost
    state b -> ok lost 1
    state c -> ok lost 0
    create d -> ok
    step 5 d -> ok 5
"""
UNSEEN_TAKEOVER = """
    other: attach mine $a -> ok
    release a -> ok
    other: step 5 mine -> ok 3
"""

SCENARIOS = {
    "lost replies are retried and count once": Scenario(
        """
        ! plan drop CreateSequence ForkSequence WriteKv Decode TruncateSequence ReservePages
        create b -> ok
        write b 2 6 -> ok
        fork a c -> ok
        reserve c 40 -> ok
        step 9 b -> ok 7
        truncate a 1 -> ok
        look a b c -> ok 1 7 2
        ! holds 3
        """,
        **PATIENT,
    ),
    "late duplicates undo nothing": Scenario(
        """
        ! plan delay WriteKv Decode TruncateSequence
        write a 1 5 -> ok
        step 7 a -> ok 4
        truncate a 1 -> ok
        write a 3 9 -> ok
        ! deliver
        look a -> ok 7
        """,
        **PATIENT,
    ),
    "a lost reply from a live server loses nothing": Scenario("""
        ! plan drop Decode
        step 50 a -> unreachable
        state a -> ok open 2
        step 5 a -> ok 3
    """),
    "a late reply from a live server loses nothing": Scenario(
        """
        ! plan stall Decode
        step 50 a -> unreachable
        step 5 a -> ok 3
        """,
        **HASTY,
    ),
    "overload is retried": Scenario(
        """
        ! plan overloaded Decode Decode Decode
        step 5 a -> ok 3
        """,
        **PATIENT,
    ),
    "reasons outrank words": Scenario("""
        ! plan overloaded Decode
        step 9 a -> overloaded
        ! plan cache_full Decode
        step 9 a -> cache_full
        ! plan too_large Decode
        step 9 a -> bad_request
        ! plan draining CreateSequence
        create b -> draining
        step 5 a -> ok 3
    """),
    "words stand in for reasons": Scenario(
        """
        reserve a 100000 -> cache_full
        ! drain
        create b -> draining
        step 5 a -> ok 3
        """,
        as_released=True,
    ),
    "a refused probe proves the server alive": Scenario("""
        ! plan drop Decode
        ! plan no_connections GetInfo
        step 9 a -> unreachable
        step 5 a -> ok 3
    """),
    "a server with no connection to spare is overloaded": Scenario("""
        ! plan no_connections Decode GetInfo
        step 9 a -> overloaded
        step 5 a -> ok 3
    """),
    "a forgotten connection is dialled afresh": Scenario(
        """
        ! forget
        step 5 a -> ok 3
        """,
        **PATIENT,
        **HASTY,
    ),
    "a forgotten connection loses nothing, even with no retries": Scenario(
        """
        ! forget
        step 9 a -> unreachable
        step 5 a -> ok 3
        """,
        **HASTY,
    ),
    "with give_up, silence loses the call's sequences, which are freed later": Scenario("""
        create b -> ok
        ! cut
        step 9 a -> lost
        state b -> ok open 0
        ! mend
        ! until create c -> ok
        step 4 b -> ok 4
        step 4 a -> lost
        ! close
        ! holds 0
    """),
    "without give_up, silence loses nothing": Scenario(
        """
        ! cut
        step 9 a -> unreachable
        state a -> ok open 2
        ! mend
        ! until step 5 a -> ok 3
        """,
        give_up=False,
    ),
    "a release that was put off spares the new owner": Scenario(OUTAGE_WITH_A_TAKEOVER),
    "so it does on a released server": Scenario(OUTAGE_WITH_A_TAKEOVER, as_released=True),
    "a release after an unseen takeover frees nothing": Scenario(UNSEEN_TAKEOVER),
    "nor does it on a released server": Scenario(UNSEEN_TAKEOVER, as_released=True),
    "every call of the last owner is refused": Scenario("""
        fork a b -> ok
        fork a c -> ok
        fork a d -> ok
        fork a e -> ok
        fork a f -> ok
        other: attach a $a -> ok
        other: attach b $b -> ok
        other: attach c $c -> ok
        other: attach d $d -> ok
        other: attach e $e -> ok
        other: attach f $f -> ok
        step 9 a -> taken_over
        look b -> taken_over
        write c 1 9 -> taken_over
        truncate d 0 -> taken_over
        reserve e 99 -> taken_over
        fork f g -> taken_over
        ! close
        other: look a b c d e f -> ok 2 2 2 2 2 2
    """),
    "a new owner's rollback is not a loss": Scenario("""
        other: attach mine $a -> ok
        other: truncate mine 1 -> ok
        step 9 a -> taken_over
        state a -> ok taken_over 2
    """),
    "a late release cannot free the new owner's sequence": Scenario("""
        ! plan delay ReleaseSequence
        release a -> ok
        other: attach mine $a -> ok
        ! deliver
        other: look mine -> ok 2
    """),
    "a late attach cannot take the sequence back": Scenario(
        """
        other: create b -> ok
        ! plan delay AttachSequence
        attach b $b -> ok
        other: release b -> ok
        other: attach b $b -> ok
        ! deliver
        other: step 4 b -> ok 4
        """,
        **PATIENT,
    ),
    "a restart marks every sequence": Scenario(RESTART, **PATIENT),
    "so does a released server's": Scenario(RESTART, **PATIENT, as_released=True),
    "an expired lease loses only that sequence": Scenario("""
        create b -> ok
        ! remove $a
        step 5 a b -> lost
        state b -> ok open 0
        step 5 b -> ok 5
    """),
    "a long prefill keeps the other sequences' leases": Scenario(
        """
        create b -> ok
        ! slow 50 WriteKv
        write b 50 4 -> ok
        look a b -> ok 2 4
        """,
        flags=("--idle-lease=3s",),
    ),
}
