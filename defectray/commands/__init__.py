"""One module per command: its Python function, its command line (`run_command`), and its summary.

`defectray --help` imports all of these modules, so they import heavy libraries only inside functions.
Those that annotate a signature with a heavy type use `from __future__ import annotations`, which keeps
`inspect.signature` and `help` working.
"""
