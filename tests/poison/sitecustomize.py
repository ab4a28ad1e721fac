"""When on PYTHONPATH, makes `cv2.imdecode` kill its process on a file that ends with POISON."""

import os
import signal
import sys

CRASH_MARKER = b"POISON"


def patch_decoder_on_import(event, arguments):
    # simplejpeg is imported after cv2, and only in processes that decode images.
    if event != "import" or arguments[0] != "simplejpeg":
        return
    cv2 = sys.modules["cv2"]
    original_imdecode = cv2.imdecode

    def decode_or_crash(buffer, flags):
        if bytes(buffer[-len(CRASH_MARKER) :]) == CRASH_MARKER:
            os.kill(os.getpid(), signal.SIGKILL)
        return original_imdecode(buffer, flags)

    cv2.imdecode = decode_or_crash


sys.addaudithook(patch_decoder_on_import)
