"""When on PYTHONPATH, makes every Python process log and refuse DNS lookups and connections to non-loopback hosts."""

import os
import sys

LOOPBACK_HOSTS = (None, "", "localhost", "127.0.0.1", "::1")


def refuse_remote_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK_HOSTS:
        with open(os.environ["NETWORK_GUARD_LOG"], "a") as log_file:
            print(event, host, sys.argv, file=log_file)
        raise ConnectionRefusedError(host)


sys.addaudithook(refuse_remote_hosts)
