"""Run this process's job on the study's fork server, and stand in for it towards Snakemake.

The client sends its standard streams, arguments, working directory and environment. The worker
replies with its process id and later its exit status, each as one line.

Every local job pays for this module's imports. It uses `_signal`, `_socket` and `marshal`, because
importing `signal`, `socket` and `json` takes as long as starting the interpreter.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys

SOCKET_VARIABLE = "CNLI_STUDY_FORK_SERVER"
_FORWARDED_SIGNALS = (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP, _signal.SIGQUIT)


def _send_request(connection: _socket.socket) -> None:
    """Send the standard streams, followed by the other fields of the server's `_Request`."""
    descriptors = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in range(3))
    connection.sendmsg([b"\n"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    connection.sendall(marshal.dumps((sys.argv, os.getcwd(), dict(os.environ))))  # noqa: PTH109


def _forward_signals(worker_pid: int) -> None:
    def forward_signal(signal_number: int, _frame: object) -> None:
        try:
            os.kill(worker_pid, signal_number)
        except ProcessLookupError:
            return

    for signal_number in _FORWARDED_SIGNALS:
        _signal.signal(signal_number, forward_signal)


def delegate_job() -> None:
    """Exit with the status of a worker that ran the job, or return if no server accepts it."""
    # Removing the variable keeps a nested study, started by a user's command, off this server.
    if not (socket_path := os.environ.pop(SOCKET_VARIABLE, None)):
        return
    connection = _socket.socket(_socket.AF_UNIX)
    with os.fdopen(os.dup(connection.fileno()), "rb") as replies:
        try:
            connection.connect(socket_path)
            _send_request(connection)
            worker_pid = int(replies.readline())
        except (OSError, ValueError):
            return
        finally:
            connection.close()
        _forward_signals(worker_pid)
        # The stream ends once the worker has exited. It has no status only if both the worker
        # and the server were killed.
        exit_status = int([-_signal.SIGKILL, *replies][-1])
    if exit_status < 0:
        if exit_status != -_signal.SIGKILL:  # SIGKILL has no handler to reset.
            _signal.signal(-exit_status, _signal.SIG_DFL)
        _signal.raise_signal(-exit_status)
    os._exit(exit_status)
