- id: rlslurm-render-check
  name: rlslurm render --check
  description: Each committed script is still what its site and job give.
  language: python
  # A change to a site or a job makes scripts stale that are not in the commit, so all are checked.
  entry: sh -c 'git grep -Ilz "^. rlslurm-seal. format" -- "$@" | xargs -0r rlslurm render --check --' sh
  pass_filenames: false
  always_run: true
