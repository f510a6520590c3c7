"""Any command on a Ray cluster. Its modules are also the defaults for a workload that lacks one."""
