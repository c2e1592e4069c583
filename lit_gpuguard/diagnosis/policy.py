"""Every duration by which the guard decides, in seconds. Ending a healthy run is worse than a hang, so they are long.

The manual's table "When a run is ended" shows the first group.
"""

# The default limits

NOTICE_AFTER_S = 30.0
NOTICE_AFTER_STEPS = 3
IDLE_CULPRIT_S = 300.0
IDLE_LEFTOVER_S = 60.0
"""Long enough for the user to end it after the first notice, and so keep the run."""
FIRST_COLLECTIVE_S = 120.0
CUT_OFF_S = 60.0
ALL_IDLE_S = 1800.0
BEFORE_GROUP_TIMEOUT_S = 10.0
DEFAULT_GROUP_TIMEOUT_S = 1800.0

# Looking at a job that makes no progress

SHORTEST_SAMPLE_GAP_S = 0.5
LONGEST_SAMPLE_GAP_S = 3.0
SHORTEST_USAGE_SPAN_S = 0.3
"""Two readings that are closer than this cannot tell work from rest."""
CONFIRM_AFTER_S = {
    "gloo": {"conflict": 0.4, "lost": 0.4, "cycle": 2.0},
    # NCCL's watchdog notes a finished call up to a second late, and a long kernel can look like a wait.
    "nccl": {"conflict": 1.2, "lost": 1.2, "cycle": 3.0},
}
"""How long each kind of proof of a deadlock must stay the same before it is acted on."""
SHORT_GROUP_TIMEOUT_S = 60.0
"""A cycle through a gloo group with a timeout as short as this is left for that timeout to break."""
NEAR_TORCH_TIMEOUT_S = 10.0
"""From this long before torch's own timeout, each sample is a full one, and is kept for the verdict."""
KEPT_SAMPLE_S = 20.0

# After a failure

SETTLE_S = 1.0
"""The time for the other ranks to fail in the same way, or to get the same signal."""
COORDINATOR_WITHIN_S = 9.0
"""The time that a node leaves to the coordinator, before it judges a failure by itself."""
MISSED_WITHIN_S = 3.0
"""How long the main process holds a clean exit for a peer that is in the script's own code."""

# Ending

CLEAN_UP_S = 300.0
"""For exit handlers, threads and files that are being written, and for the step that SIGTERM has met."""
CLEAN_UP_STUCK_S = 1.5
"""A clean-up that has waited for peers or for its GPU this long, with no rank at work, will never finish."""
PEERS_GO_ON_FOR_S = 4.0
"""Before a rank is interrupted for a peer's failure. Lightning looks for dead ranks every 5 s."""
LOGGERS_WITHIN_S = 10.0
"""For closing the loggers of a rank whose clean-up has used up its time."""
SHOW_VERDICT_WITHIN_S = 3.0
"""A launcher prints the verdict last, after the ranks' end. If that takes longer, it is printed before too."""
STUCK_AFTER_INTERRUPT_S = 5.0
SIGNAL_FORGOTTEN_AFTER_S = 30.0
"""A rank that makes progress this long after a signal has handled it, and trains on."""
SIGNAL_SEEN_WITHIN_S = 1.0
"""The sentinel learns of a signal late, so a program that began this long before counts as begun after it."""
DRAIN_SAMPLE_GAP_S = 1.0
ORPHANS_WITHIN_S = 3.0
LAUNCHER_WITHIN_S = 5.0

# Several nodes

DISCOVER_WITHIN_S = 20.0
NODE_SILENT_AFTER_S = 4.0
