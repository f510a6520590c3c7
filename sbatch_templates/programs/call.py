"""Run a submitit job with the copy of submitit beside this file: call.py SUBMITTERS_PYTHON_VERSION FOLDER."""

import os
import sys
from pathlib import Path


def main(theirs: str, folder: str) -> None:
    # Python looks beside this file first. What is in `spare` serves only an image that has none of its own.
    sys.path.append(str(Path(__file__).with_name("spare")))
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
