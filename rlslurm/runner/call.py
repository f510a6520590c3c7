"""Run a submitit job with the executor's copy of submitit: call.py KIT SUBMITTERS_PYTHON_VERSION FOLDER.

It is run as a file, so that a function which imports rlslurm does not get the script's part of that.
"""

import os
import sys


def main(kit: str, theirs: str, folder: str) -> None:
    sys.path[0] = kit
    sys.path.append(os.path.join(kit, "spare"))  # This serves only an image that has none of its own.
    import submitit
    from submitit.core import submission

    os.environ["SUBMITIT_FOLDER"] = folder
    pickle, ours = submitit.JobEnvironment().paths.submitted_pickle, "{}.{}".format(*sys.version_info)
    # Another version's bytecode would crash the interpreter. A function that is imported by name has none.
    if ours != theirs and pickle.exists() and b"CodeType" in pickle.read_bytes():
        sys.exit(
            f"error: the function was pickled by Python {theirs}, and the image has Python {ours}\n"
            f"try: define it in a module that both can import, or submit from Python {ours}"
        )
    sys.path.insert(1, os.getcwd())
    submission.process_job(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
