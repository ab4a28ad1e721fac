"""`defectray select` as a Ray job, with the same arguments.

As `select.py`, this file would shadow the standard library's `select` for every script in this directory.
"""

import sys

from defectray.cli import main

if __name__ == "__main__":
    main(["select", *sys.argv[1:]])
