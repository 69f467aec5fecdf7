"""What a replica and its scheduler tell each other of a lease, beside vLLM's own parameters."""

READ_BY = "guiderail_read_by"
"""To a decoder's scheduler: the `time.monotonic()` by which the read must have ended."""

WORKED_S = "guiderail_worked_s"
"""From a prefiller's: the time from the request's arrival to the start of its lease."""

LAPSED = "guiderail_lease_lapsed"
"""The `stop_reason` of a request that was dropped because it had not read in time."""
