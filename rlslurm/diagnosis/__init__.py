"""Name the first cause of a failure, from a log, the run's records and the scheduler."""
