"""The real slmPy's server on monitor 0, bound to loopback. Prints its port. Run by an interpreter that has slmPy."""

import os
import socket
import sys

import numpy as np
import slmpy


class LoopbackSocket(socket.socket):
    def bind(self, address):
        super().bind(("127.0.0.1", 0))

    def listen(self, backlog):
        super().listen(backlog)
        print("port", self.getsockname()[1], flush=True)
        sys.stdout = sys.stderr


class LegacyRgbArray(np.ndarray):
    tostring = np.ndarray.tobytes


class CompatibleDisplay(slmpy.SLMdisplay):
    def updateArray(self, array, sleep):
        """Support numpy versions without `tostring`."""
        super().updateArray(array if hasattr(array, "tostring") else np.dstack([array] * 3).view(LegacyRgbArray), sleep)


socket.socket = LoopbackSocket
try:
    CompatibleDisplay(monitor=0, isImageLock=True).listen_port(timeout=float(sys.argv[1]))
finally:
    os._exit(0)
