"""An interpreter of bash that cannot start a process or write a file. Real bash has no such mode."""
