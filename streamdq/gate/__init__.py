"""The gate: reads the source topic, and writes each record to the clean or the quarantine topic exactly once.

`GateSession.read` fetches a batch. `Pipeline` evaluates it, claims its ids in Redis and routes its records.
`Transaction` writes them, and commits them with the source offsets. Any error aborts the transaction and closes the
session. The next session reads from the committed offsets, and a claim that a record already owns is no conflict.
"""
