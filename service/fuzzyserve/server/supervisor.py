"""uvicorn's supervisor, extended to notice a worker that dies during a health check."""

from uvicorn.supervisors import Multiprocess


class WorkerSupervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # uvicorn keeps its copy of the worker's end of the pipe open. It would then see no EOF,
        # and neither replace the worker nor handle SIGTERM until the check times out.
        for worker in self.processes:
            worker.child_conn.close()
        super().keep_subprocess_alive()
