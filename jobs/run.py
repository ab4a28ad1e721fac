"""`defectray run` as a Ray job, with the same arguments."""

import sys

from defectray.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
